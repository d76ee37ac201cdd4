package files

import (
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/fingerprint/fingerprinttest"
)

func TestABlockThatTurnsIntoItsTwinIsSent(t *testing.T) {
	block, twin := fingerprinttest.Twins(blockSize)
	for _, blocks := range []int{1, 2 * minBlocksPerWorker} {
		from := t.TempDir()
		write(t, from+"/file", slices.Repeat(block, blocks))
		m := newMove(t, Tree{Root: from}, t.TempDir())
		m.pass(PassOptions{})
		write(t, from+"/file", slices.Repeat(twin, blocks))
		m.finish()
	}
}

func TestAWriteThatEndsAfterThePassIsSent(t *testing.T) {
	from := t.TempDir()
	write(t, from+"/db", noise(1, blockSize))
	write(t, from+"/idle", noise(2, blockSize))
	m := newMove(t, Tree{Root: from}, t.TempDir())
	// A page that is already dirty stands for a slow device: the times are set, and the bytes come later.
	data, _ := mapShared(t, from+"/db")
	data[0]++
	settle(t)
	m.pass(PassOptions{Writing: []FileID{idOf(t, from+"/db")}})

	data[1]++
	require.NoError(t, unix.Munmap(data))
	require.Equal(t, 1, m.finish().Entries)
}

func TestDirectWritesAreThoseOfAProcessThatMayBeWriting(t *testing.T) {
	dir := t.TempDir()
	for name, flags := range map[string]int{"/direct": unix.O_RDWR | unix.O_DIRECT, "/read": unix.O_DIRECT, "/buffered": unix.O_RDWR} {
		file, err := os.OpenFile(dir+name, os.O_CREATE|flags, 0o600)
		if err != nil {
			t.Skip("NOT TESTED: this file system has no direct I/O: ", err)
		}
		defer func() { _ = file.Close() }()
	}
	var pipe [2]int
	require.NoError(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer func() { _ = unix.Close(pipe[0]) }()
	go func() {
		_, _ = unix.Write(pipe[1], make([]byte, 1<<20))
		_ = unix.Close(pipe[1])
	}()
	require.Eventually(t, func() bool {
		return slices.Equal([]FileID{idOf(t, dir+"/direct")}, DirectWrites([]int{os.Getpid()}))
	}, time.Minute, time.Millisecond)
}

func TestWhatAMountHidArrivesOnceThatIsGone(t *testing.T) {
	from := t.TempDir()
	write(t, from+"/dir/point/hidden", []byte("content"))
	require.NoError(t, unix.Mount("tmpfs", from+"/dir/point", "tmpfs", 0, ""))
	m := newMove(t, Tree{Root: from}, t.TempDir())
	settle(t)
	m.pass(PassOptions{})

	require.NoError(t, unix.Unmount(from+"/dir/point", 0))
	m.pass(PassOptions{Final: true})

	assert.FileExists(t, m.to+"/dir/point/hidden")
}
