package sockets

import (
	"fmt"
	"math"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// listener is a Unix socket that must listen again. SO_PEERCRED tells its clients who called listen, and
// CRIU does that as root, in the first process that holds it.
type listener struct {
	At     proc.Descriptor
	Socket uint64
	// backlog comes from the images.
	backlog uint32
}

// readListener returns nothing for a socket that CRIU gets right. d must be its first descriptor.
func readListener(c reach.Container, d proc.Descriptor, fd int) ([]listener, error) {
	if listens, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listens == 0 {
		return nil, err
	}
	caller, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return nil, err
	}
	var socket unix.Stat_t
	if err := unix.Fstat(fd, &socket); err != nil {
		return nil, err
	}
	holder := d
	if status, err := proc.StatusOf(int(caller.Pid)); err == nil && c[status.InnerID()] == int(caller.Pid) {
		for theirs, name := range proc.Descriptors(int(caller.Pid)) {
			if uint64(proc.SocketOf(name)) == socket.Ino {
				holder = proc.Descriptor{Pid: status.InnerID(), Fd: theirs}
			}
		}
	}
	// A server may have listened as root, and given that up since.
	if caller.Uid == 0 && (holder.Pid == d.Pid && caller.Gid == 0 || !isRoot(c[holder.Pid])) {
		return nil, nil
	}
	return []listener{{At: holder, Socket: socket.Ino}}, nil
}

func isRoot(pid int) bool {
	status, err := proc.StatusOf(pid)
	_, effective := status.User()
	return err == nil && effective == 0
}

func readBacklogs(images image.Dir, listeners []listener) error {
	if len(listeners) == 0 {
		return nil
	}
	files, err := image.Entries[fdinfo.FileEntry](images.File("files"))
	backlogs := map[uint32]uint32{}
	for _, file := range files {
		backlogs[file.GetUsk().GetIno()] = file.GetUsk().GetBacklog()
	}
	for i, l := range listeners {
		listeners[i].backlog = min(backlogs[uint32(l.Socket)], math.MaxInt32)
	}
	return err
}

// ListenAgain has each listener's process make the call itself.
func (n *Notes) ListenAgain(c reach.Container, halted tracee.Halted) error {
	for _, l := range n.Listeners {
		err := c.Inside(halted, l.At.Pid, func(g *tracee.Guest) error {
			_, err := g.Call(unix.SYS_LISTEN, uint64(l.At.Fd), uint64(l.backlog))
			return err
		})
		if err != nil {
			return fmt.Errorf("listen on descriptor %d again: %w", l.At.Fd, err)
		}
	}
	return nil
}
