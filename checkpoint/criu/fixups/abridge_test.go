package fixups

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyLargePlainMappingsAreAbridged(t *testing.T) {
	const start, large = 0x10000000, 8 << 40
	for _, c := range []struct {
		size         uint64
		rest, flags  string
		wantAbridged bool
	}{
		{large, "---p 00000000 00:00 0 ", "mr mw me", true},
		{large, "rw-p 00000000 00:00 0    [heap]", "rd wr uw", true},
		{large, "rw-p 00000000 00:00 0    [anon: Go: heap]", "rd wr", true},
		{pageSize, "rw-p 00000000 00:00 0 ", "rd wr", false},
		{large, "rwxp 00000000 00:00 0 ", "rd wr ex", false},
		{large, "rw-p 00000000 00:00 0    [stack]", "rd wr gd", false},
		{large, "rw-p 00000000 00:00 0 ", "rd wr lo", false},
		{large, "rw-s 00000000 00:01 7    /dev/zero (deleted)", "rd wr sh", false},
		{large, "rw-p 00000000 08:01 7    /data", "rd wr", false},
	} {
		shown, wantEnds := c.size, map[uint64]uint64{}
		if c.wantAbridged {
			shown, wantEnds[start] = pageSize, start+c.size
		}
		text, ends := abridge(fmt.Sprintf("%x-%x %s\nRss: 4 kB\nAnonymous: 4 kB\nVmFlags: %s \n", start, start+c.size, c.rest, c.flags))
		assert.Equal(t, fmt.Sprintf("%x-%x %s\nVmFlags: %s \n", start, start+shown, c.rest, c.flags), text)
		assert.Equal(t, wantEnds, ends, c.rest)
	}
}

func TestACoveredFileIsSeenOnlyInsideTheView(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("It needs root.")
	}
	v, err := NewView()
	require.NoError(t, err)
	defer close(v)
	path, file := fmt.Sprintf("/proc/%d/smaps", os.Getpid()), filepath.Join(t.TempDir(), "smaps")
	require.NoError(t, os.WriteFile(file, []byte("abridged"), 0o600))
	require.NoError(t, v.cover(path, file))

	var inside []byte
	require.NoError(t, v.Inside(func() (err error) { inside, err = os.ReadFile(path); return err }))
	assert.Equal(t, "abridged", string(inside))
	outside, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Contains(t, string(outside), "VmFlags")
}

func TestForesightIsUsedOnlyWhileItIsTrue(t *testing.T) {
	sleeper := exec.CommandContext(t.Context(), "cat")
	in, err := sleeper.StdinPipe()
	require.NoError(t, err)
	out, err := sleeper.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, sleeper.Start())
	defer func() { _, _ = in.Close(), sleeper.Wait() }()
	_, err = in.Write([]byte{0})
	require.NoError(t, err)
	_, err = out.Read(make([]byte, 1))
	require.NoError(t, err)
	pid := sleeper.Process.Pid

	early, err := abridgeProcess(pid, 1)
	require.NoError(t, err)
	early.foreseen = true
	used, err := foresight{pid: early}.abridge(pid, 1)
	require.NoError(t, err)
	require.Same(t, early, used)

	early.smaps = strings.Replace(early.smaps, " mr ", " mr uw sd ", 1)
	require.NoError(t, early.confirm())
	early.smaps = strings.Replace(early.smaps, " mr ", " mr lo ", 1)
	require.ErrorContains(t, early.confirm(), "changed the flags")

	early.maps += "1000-2000 rw-p 00000000 00:00 0\n"
	used, err = foresight{pid: early}.abridge(pid, 1)
	require.NoError(t, err)
	require.NotSame(t, early, used)
	require.NoError(t, used.confirm())
}
