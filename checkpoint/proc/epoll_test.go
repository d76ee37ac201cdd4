package proc

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAWatchedFileIsFoundUnderItsPresentNumber(t *testing.T) {
	for kind, open := range map[string]func() (int, error){
		"socket":  func() (int, error) { return unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0) },
		"eventfd": func() (int, error) { return unix.Eventfd(0, 0) },
	} {
		t.Run(kind, func(t *testing.T) {
			keep := func(fd int, err error) int {
				require.NoError(t, err)
				t.Cleanup(func() { _ = unix.Close(fd) })
				return fd
			}
			set, added := keep(unix.EpollCreate1(0)), keep(open())
			require.NoError(t, unix.EpollCtl(set, unix.EPOLL_CTL_ADD, added, &unix.EpollEvent{Events: unix.EPOLLIN}))
			watches, err := Watches(os.Getpid(), set)
			require.NoError(t, err)
			require.Len(t, watches, 1)
			isAt := watches[0].IsAt
			assert.Equal(t, added, watches[0].Fd)
			assert.True(t, isAt(added))

			copied := keep(unix.Dup(added))
			require.NoError(t, unix.Dup3(keep(open()), added, 0))
			assert.False(t, isAt(added))
			assert.True(t, isAt(copied))
		})
	}
}
