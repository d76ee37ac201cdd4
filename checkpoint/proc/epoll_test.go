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
			inPlace := func() bool {
				tables, err := TablesOf([]int{os.Getpid()})
				require.NoError(t, err)
				return watches[0].IsIn(tables[os.Getpid()])
			}
			assert.Equal(t, added, watches[0].Fd)
			assert.True(t, inPlace())

			copied := keep(unix.Dup(added))
			require.NoError(t, unix.Dup3(keep(open()), added, 0))
			assert.False(t, inPlace())
			same, err := watches[0].Compare(copied)
			require.NoError(t, err)
			assert.True(t, same)
		})
	}
}
