package facade

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/facade/hook"
)

// ramfs lists as tmpfs did before Linux 6.6.
func TestWhatRemainsOfAListingThatRemovesAsItGoes(t *testing.T) {
	const files = 100
	for kind, magic := range map[string]int64{"ramfs": unix.RAMFS_MAGIC, "tmpfs": unix.TMPFS_MAGIC} {
		t.Run(kind, func(t *testing.T) {
			dir := t.TempDir()
			runtime.LockOSThread() // The thread ends with the test, and its mounts with it.
			require.NoError(t, unix.Unshare(unix.CLONE_NEWNS))
			require.NoError(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
			require.NoError(t, unix.Mount(kind, dir, kind, 0, ""))
			defer func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
			for i := range files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), nil, 0o600))
			}
			fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
			require.NoError(t, err)
			f := hook.Folder(fd)
			defer f.Close()
			read := func(bytes int) []string {
				buffer := make([]byte, bytes)
				n, err := unix.Getdents(fd, buffer)
				require.NoError(t, err)
				_, _, names := unix.ParseDirent(buffer[:n], -1, nil)
				return names
			}
			removed := read(512)
			for _, name := range removed {
				require.NoError(t, os.Remove(filepath.Join(dir, name)))
			}
			position, err := f.Position()
			require.NoError(t, err)

			entries, err := entriesAfter(f, position, magic)

			require.NoError(t, err)
			assert.Len(t, entries, files-len(removed))
			assert.Len(t, read(64<<10), files-len(removed), "the program's own listing goes on")
		})
	}
}
