package preflight

import (
	"os"
	"os/exec"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAProcessTellsWhichRegistersItMayUse(t *testing.T) {
	var want uint64
	if _, _, errno := unix.Syscall(unix.SYS_ARCH_PRCTL, getPermittedState, uintptr(unsafe.Pointer(&want)), 0); errno != 0 || os.Geteuid() != 0 {
		t.Skip("NOT TESTED: it needs root, and Linux 5.16")
	}
	child := exec.Command("cat")
	in, err := child.StdinPipe()
	require.NoError(t, err)
	out, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	echo := func() {
		_, err := in.Write([]byte{1})
		require.NoError(t, err)
		_, err = out.Read(make([]byte, 1))
		require.NoError(t, err)
	}
	echo()
	got, err := permittedState(child.Process.Pid)
	require.NoError(t, err)
	require.Equal(t, want, got)
	echo()
	require.NoError(t, in.Close())
	require.NoError(t, child.Wait())
}
