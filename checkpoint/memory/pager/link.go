package pager

import (
	"encoding/binary"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

type noteKind uint8

const (
	// To the loader, in this order.
	noteOpen noteKind = iota + 1
	noteAdopt
	noteSettle
	noteLoad

	// From the loader.
	noteSettled
	noteFilled
	noteFinished
	noteFailed
)

// note is a message between a Pager and its loader, which are always of one release.
type note struct {
	kind noteKind
	// pid is as seen inside the container.
	pid  int32
	uffd *userfaultfd
	// text is a folder, or an error.
	text string
}

const (
	noteHeaderBytes = 5
	maxNoteBytes    = 8 << 10
)

// link carries notes. It is safe for concurrent use.
type link struct{ *net.UnixConn }

func newLink() (link, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return link{}, nil, err
	}
	near, far := os.NewFile(uintptr(pair[0]), "pager"), os.NewFile(uintptr(pair[1]), "loader")
	defer func() { _ = near.Close() }()
	l, err := linkOver(near)
	if err != nil {
		_ = far.Close()
	}
	return l, far, err
}

func linkOver(socket *os.File) (link, error) {
	conn, err := net.FileConn(socket)
	if err != nil {
		return link{}, err
	}
	return link{conn.(*net.UnixConn)}, nil
}

func (l link) send(n note) error {
	data := append(binary.NativeEndian.AppendUint32([]byte{byte(n.kind)}, uint32(n.pid)), n.text...)
	var rights []byte
	if n.uffd != nil {
		rights = unix.UnixRights(int(*n.uffd))
	}
	_, _, err := l.WriteMsgUnix(data[:min(len(data), maxNoteBytes)], rights, nil)
	return err
}

func (l link) receive() (note, error) {
	data, uffd, err := receiveWithDescriptor(l.UnixConn, make([]byte, maxNoteBytes))
	if err != nil {
		return note{}, err
	} else if len(data) < noteHeaderBytes {
		return note{}, io.EOF
	}
	return note{noteKind(data[0]), int32(binary.NativeEndian.Uint32(data[1:])), uffd, string(data[noteHeaderBytes:])}, nil
}

// awaitNote returns when receive would not wait.
func (l link) awaitNote() error {
	raw, err := l.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool {
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return ready != 0
	})
}

// receiveWithDescriptor returns nil for a message that has none.
func receiveWithDescriptor(conn *net.UnixConn, buffer []byte) ([]byte, *userfaultfd, error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLength, _, _, err := conn.ReadMsgUnix(buffer, control)
	if err != nil {
		return nil, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlLength])
	if err != nil || len(messages) == 0 {
		return buffer[:n], nil, err
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) == 0 {
		return buffer[:n], nil, err
	}
	return buffer[:n], new(userfaultfd(fds[0])), nil
}
