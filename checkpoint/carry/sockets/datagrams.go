package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// datagramQueue says who sent what is unread on a Unix datagram socket. CRIU queues it all from one socket.
type datagramQueue struct {
	At      proc.Descriptor
	Senders []address
}

type datagram struct {
	sender    address
	data      []byte
	hasRights bool
}

// address is the bytes of a sun_path, which x/sys/unix would cut short or alter.
type address string

func (a address) isPath() bool { return a != "" && a[0] != 0 }

func (a address) path() string { return strings.TrimRight(string(a), "\x00") }

const familySize = 2

func (a address) raw() []byte {
	return append(binary.NativeEndian.AppendUint16(nil, unix.AF_UNIX), a...)
}

// rawAddress is room for the kernel to write an address to.
type rawAddress [unix.SizeofSockaddrAny]byte

func (r *rawAddress) cut(size uint32) address {
	return address(r[familySize:min(max(int(size), familySize), len(r))])
}

func addressOf(fd int) (address, error) {
	var raw rawAddress
	size := uint32(len(raw))
	if _, _, errno := unix.Syscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&raw)), uintptr(unsafe.Pointer(&size))); errno != 0 {
		return "", errno
	}
	return raw.cut(size), nil
}

func (a address) bind(fd int) error {
	raw := a.raw()
	if _, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&raw[0])), uintptr(len(raw))); errno != 0 {
		return errno
	}
	return nil
}

func (a address) send(fd int, m message) error {
	raw, data := a.raw(), unix.Iovec{Base: unsafe.SliceData(m.data), Len: uint64(len(m.data))}
	header := unix.Msghdr{Name: &raw[0], Namelen: uint32(len(raw)), Iov: &data, Iovlen: 1}
	if len(m.rights) > 0 {
		control := unix.UnixRights(m.rights...)
		header.Control, header.Controllen = &control[0], uint64(len(control))
	}
	if _, _, errno := unix.Syscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), unix.MSG_DONTWAIT); errno != 0 {
		return errno
	}
	return nil
}

// readQueue notes what CRIU's images will lack of a socket's unread datagrams. The peek also serves CRIU, which
// takes an empty datagram for the queue's end unless it has been peeked at before.
func (n *Notes) readQueue(d proc.Descriptor, fd int) error {
	style, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if err != nil || style == unix.SOCK_STREAM || reach.Readiness(fd)&unix.POLLIN == 0 {
		return err
	}
	if listens, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listens != 0 || err != nil {
		return err
	}
	queue, err := peekQueue(fd, style)
	own, nameErr := addressOf(fd)
	var socket unix.Stat_t
	if err := errors.Join(err, nameErr, unix.Fstat(fd, &socket)); err != nil {
		return err
	}
	if _, unconnected := unix.Getpeername(fd); own != "" && unconnected != nil && len(queue) > 0 {
		named := datagramQueue{At: d}
		for _, each := range queue {
			named.Senders = append(named.Senders, each.sender)
		}
		n.Queues = append(n.Queues, named)
	}
	gapped, err := gapsIn(socket.Ino, queue)
	n.GappedQueues = append(n.GappedQueues, gapped...)
	return err
}

// peekingFromTheStart makes each peek show what follows the one before.
func peekingFromTheStart(fd int, peek func() error) error {
	offset, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF)
	if err := errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0)); err != nil {
		return err
	}
	return errors.Join(peek(), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF, offset))
}

func peekQueue(fd, style int) (queue []datagram, err error) {
	buffer := make([]byte, 64<<10)
	err = peekingFromTheStart(fd, func() error {
		// A socket of packets that is shut down gives empty ones without end.
		for continued := false; style == unix.SOCK_DGRAM || !isShutDown(fd); {
			var sender rawAddress
			header := unix.Msghdr{Name: &sender[0], Namelen: uint32(len(sender)), Iov: &unix.Iovec{Base: &buffer[0], Len: uint64(len(buffer))}, Iovlen: 1}
			size, _, errno := unix.Syscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), unix.MSG_PEEK|unix.MSG_DONTWAIT)
			if errno == unix.EAGAIN {
				break
			} else if errno != 0 {
				return errno
			}
			if !continued {
				queue = append(queue, datagram{sender: sender.cut(header.Namelen), hasRights: header.Flags&unix.MSG_CTRUNC != 0})
			}
			last := &queue[len(queue)-1]
			last.data, continued = append(last.data, buffer[:size]...), header.Flags&unix.MSG_TRUNC != 0
		}
		return nil
	})
	// The kernel shows an empty datagram to one peek only, but always tells the size of the first.
	if first, _ := reach.UnreadBytes(fd); style == unix.SOCK_DGRAM && first == 0 && !isShutDown(fd) && (len(queue) == 0 || !queue[0].isEmpty()) {
		queue = slices.Insert(queue, 0, datagram{})
	}
	return queue, err
}

func isShutDown(fd int) bool { return reach.Poll(fd, unix.POLLRDHUP)&unix.POLLRDHUP != 0 }

// requeue takes each datagram out of its socket, and has a socket of the right name send it again.
// Like setSockets and requeueUDP, it runs in the pod's network namespace.
func requeue(c reach.Container, queues []datagramQueue) error {
	for _, q := range queues {
		if err := c.Borrow(q.At, func(fd int) error { return resend(fd, q.Senders) }); err != nil {
			return fmt.Errorf("queue unread datagrams: %w", err)
		}
	}
	return nil
}

type message struct {
	data   []byte
	rights []int
}

func resend(fd int, senders []address) (err error) {
	messages := make([]message, len(senders))
	defer func() {
		for _, m := range messages {
			for _, right := range m.rights {
				reach.Close(right)
			}
		}
	}()
	for i := range messages {
		if messages[i], err = receive(fd); err != nil {
			return err
		}
	}
	to, err := addressOf(fd)
	if err != nil {
		return err
	}
	if to.isPath() {
		file, err := reach.OpenSocketFile(fd)
		if err != nil {
			return err
		}
		defer reach.Close(file)
		to = address(reach.LinkOf(file))
	}
	for i, name := range senders {
		if err := withSender(name, func(sender int) error { return to.send(sender, messages[i]) }); err != nil {
			return fmt.Errorf("as %q: %w", name, err)
		}
	}
	return nil
}

func receive(fd int) (m message, err error) {
	const mostRights = 253
	size, err := reach.UnreadBytes(fd)
	if err != nil {
		return m, err
	}
	m.data = make([]byte, size)
	control := make([]byte, unix.CmsgSpace(4*mostRights))
	_, used, _, _, err := unix.Recvmsg(fd, m.data, control, unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return m, err
	}
	parts, err := unix.ParseSocketControlMessage(control[:used])
	for _, part := range parts {
		rights, _ := unix.ParseUnixRights(&part) // The part is of another kind.
		m.rights = append(m.rights, rights...)
	}
	return m, err
}

const unlimitedBuffer = 1 << 29

// withSender calls use with a socket that has the name.
func withSender(name address, use func(fd int) error) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer reach.Close(fd)
	if name.isPath() {
		err = bindElsewhere(fd, name)
	} else if name != "" {
		err = name.bind(fd)
	}
	if errors.Is(err, unix.EADDRINUSE) {
		return withOwner(name, use)
	} else if err := errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, unlimitedBuffer)); err != nil {
		return err
	}
	return use(fd)
}

// bindElsewhere gives a socket a name without touching the pod's files, from a thread whose root is an empty tmpfs.
func bindElsewhere(fd int, name address) error {
	return proc.InNamespace("/proc/thread-self/ns/net", func() error {
		system, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
		if err != nil {
			return err
		}
		defer reach.Close(system)
		if err := unix.FsconfigCreate(system); err != nil {
			return err
		}
		root, err := unix.Fsmount(system, unix.FSMOUNT_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer reach.Close(root)
		for _, step := range []func() error{
			func() error { return unix.Unshare(unix.CLONE_FS) },
			func() error { return unix.Fchdir(root) },
			func() error { return unix.Chroot(".") },
			func() error { folder, _ := path.Split("./" + name.path()); return os.MkdirAll(folder, 0o700) },
		} {
			if err := step(); err != nil {
				return err
			}
		}
		return name.bind(fd)
	})
}

// withOwner calls use with the datagram socket that has an abstract name in this thread's network namespace.
// It may be in any container of the pod.
func withOwner(name address, use func(fd int) error) error {
	own, err := os.Readlink("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	pids, err := proc.NumbersIn("/proc")
	for _, pid := range pids {
		if theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid)); theirs != own || pid == os.Getpid() {
			continue
		}
		c := reach.Container{1: pid}
		held, err := c.Holdings()
		if err != nil {
			return err
		}
		for _, d := range held.UnixSockets {
			found := false
			err := c.Borrow(d, func(fd int) error {
				style, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
				if theirs, err := addressOf(fd); theirs != name || style != unix.SOCK_DGRAM {
					return err
				}
				found = true
				return use(fd)
			})
			if found || err != nil {
				return err
			}
		}
	}
	return errors.Join(err, unix.EADDRINUSE)
}

func (d datagram) isEmpty() bool { return len(d.data) == 0 }

// gapsIn returns nothing for a queue that CRIU gets right.
func gapsIn(socket uint64, queue []datagram) ([]fixups.GappedQueue, error) {
	if !slices.ContainsFunc(queue, datagram.isEmpty) {
		return nil, nil
	}
	gapped := fixups.GappedQueue{Socket: socket}
	for _, d := range queue {
		if d.hasRights && (d.isEmpty() || queue[0].isEmpty()) {
			return nil, reach.Refusal("has a descriptor unread in or behind an empty datagram")
		}
		gapped.Data = append(gapped.Data, d.data)
	}
	return []fixups.GappedQueue{gapped}, nil
}
