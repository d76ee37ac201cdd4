package reach

import (
	"errors"
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"
)

// Reopen opens the file behind one of this process's descriptors anew, without waiting.
func Reopen(fd, access int) (int, error) {
	return unix.Open(LinkOf(fd), access|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
}

// LinkOf is the path that leads to one of this process's open files.
func LinkOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// Close is for descriptors through which nothing was written that a failure could lose.
func Close(fd int) { _ = unix.Close(fd) }

// Readiness is Poll for input.
func Readiness(fd int) int16 { return Poll(fd, unix.POLLIN) }

// Poll returns what poll says of a descriptor now.
func Poll(fd int, events int16) int16 {
	poll := []unix.PollFd{{Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(poll, 0); !errors.Is(err, unix.EINTR) {
			return poll[0].Revents
		}
	}
}

// UnreadBytes is FIONREAD.
func UnreadBytes(fd int) (int, error) {
	count, err := unix.IoctlGetUint32(fd, unix.TIOCINQ)
	return int(count), err
}

// FillPipe gives a pipe or FIFO its size and its unread bytes, through a descriptor that it opens with that access.
func FillPipe(fd, access, size int, data []byte) error {
	writer, err := Reopen(fd, access)
	if err != nil {
		return err
	}
	defer Close(writer)
	if _, err := unix.FcntlInt(uintptr(writer), unix.F_SETPIPE_SZ, size); err != nil {
		return err
	}
	if n, err := unix.Write(writer, data); n != len(data) {
		return errors.Join(fmt.Errorf("only %d of %d unread bytes fit", max(n, 0), len(data)), err)
	}
	return nil
}

// OpenSocketFile opens the file that a Unix socket is bound to.
func OpenSocketFile(fd int) (int, error) {
	const request = 0x89e0 // SIOCUNIXFILE
	return unix.IoctlRetInt(fd, request)
}

// SocketKind is the arguments of socket(2).
type SocketKind struct{ Family, Style, Protocol int }

// KindOf asks a socket.
func KindOf(fd int) (kind SocketKind, err error) {
	var errs [3]error
	kind.Family, errs[0] = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	kind.Style, errs[1] = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	kind.Protocol, errs[2] = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
	return kind, errors.Join(errs[:]...)
}

// IsInternet is true of IPv4 and IPv6.
func (k SocketKind) IsInternet() bool { return k.Family == unix.AF_INET || k.Family == unix.AF_INET6 }
