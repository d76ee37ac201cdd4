package held

import (
	"encoding/binary"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAnOverflowIsAllThatIsLeftInAQueue(t *testing.T) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK)
	require.NoError(t, err)
	defer queue(fd).close()
	q, err := openQueue(os.Getpid(), fd)
	require.NoError(t, err)
	defer q.close()

	require.NoError(t, q.overflow(t.TempDir()))

	buf := make([]byte, 4096)
	n, err := unix.Read(fd, buf)
	require.NoError(t, err)
	require.Equal(t, unix.SizeofInotifyEvent, n)
	var event unix.InotifyEvent
	_, err = binary.Decode(buf, binary.NativeEndian, &event)
	require.NoError(t, err)
	require.Equal(t, unix.InotifyEvent{Wd: -1, Mask: unix.IN_Q_OVERFLOW}, event)
}
