package held

import (
	"encoding/binary"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

func TestAnOverflowIsAllThatIsLeftInAQueue(t *testing.T) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK)
	require.NoError(t, err)
	defer func() { _ = unix.Close(fd) }()

	require.NoError(t, proc.BorrowIfOpen(os.Getpid(), fd, func(own int) error { return queue(own).overflow(t.TempDir()) }))

	buf := make([]byte, 4096)
	n, err := unix.Read(fd, buf)
	require.NoError(t, err)
	require.Equal(t, unix.SizeofInotifyEvent, n)
	var event unix.InotifyEvent
	_, err = binary.Decode(buf, binary.NativeEndian, &event)
	require.NoError(t, err)
	require.Equal(t, unix.InotifyEvent{Wd: -1, Mask: unix.IN_Q_OVERFLOW}, event)
}
