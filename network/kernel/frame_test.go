package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Frames come from another node.
func FuzzFrame(f *testing.F) {
	for _, first := range []byte{0x45, 0x4F, 0x41, 0x60} {
		for _, size := range []int{0, 30, 52, 64, 72, 84, 200} {
			frame := make([]byte, 200)
			frame[IPOffset], frame[IPOffset+9] = first, unix.IPPROTO_TCP
			frame[IPOffset+6] = first >> 5 & 1 * unix.IPPROTO_UDP
			f.Add(frame[:size])
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		frame := Frame(data)
		frame.Transmission()
		if tuple := frame.Tuple(); tuple.Valid() {
			require.Equal(t, tuple.Reverse(), frame.Readdressed(tuple.Reverse(), make([]byte, 12)).Tuple())
		} else {
			require.False(t, frame.Opens())
		}
	})
}
