package preflight

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/unixdiag"
	"drover.dev/drover/internal/errclass"
)

// inspectUnixSockets judges the connections of the Unix sockets that the containers hold.
func (c *commons) inspectUnixSockets(pod checkpoint.Pod) error {
	if len(c.unixSockets) == 0 {
		return nil
	}
	sockets, err := pod.UnixSockets()
	if err != nil {
		return err
	}
	for _, inode := range slices.Sorted(maps.Keys(c.unixSockets)) {
		holder := c.unixSockets[inode]
		socket, listed := sockets[inode]
		peer, inPod := c.unixSockets[socket.Peer]
		switch {
		case c.earlier[inode].Peer != socket.Peer:
			// The connection is new, and its other end may have been missed.
		// What a listener accepts is in the network namespace of the client.
		case !listed && holder.isSocket(inode), socket.Peer != 0 && !inPod:
			c.addPassing(errclass.UnsupportedSocket, "%s has a Unix socket connected to a process outside the pod", holder.title)
		case socket.Peer == 0 || peer.container == holder.container:
		case c.stock:
			c.Add(errclass.NeedsDroverRuntime, "%s has a Unix socket connected to %s", holder.title, peer.title)
		case peer.awaitsDescriptors():
			c.addPassing(errclass.UnsupportedSocket, "%s has not received a descriptor that %s sent it", peer.title, holder.title)
		}
		if !socket.Listens && socket.Unread > 0 && holder.receivesCredentials() {
			c.addPassing(errclass.UnsupportedSocket, "%s has a Unix socket with unread credentials", holder.title)
		}
	}
	return c.inspectBacklogs(pod, sockets)
}

// inspectBacklogs finds listeners that do not accept. One that is merely busy is
// given time in the pause.
func (c *commons) inspectBacklogs(pod checkpoint.Pod, first unixdiag.Sockets) error {
	const looks = 20
	stuck := first.Backlogged()
	for look := 0; look < looks && len(stuck) > 0; look++ {
		time.Sleep(checkpoint.BacklogPatience / looks)
		now, err := pod.UnixSockets()
		if err != nil {
			return err
		}
		backlogged := now.Backlogged()
		stuck = slices.DeleteFunc(stuck, func(listener uint32) bool {
			return !slices.Contains(backlogged, listener) || now[listener].Waiting[0] != first[listener].Waiting[0]
		})
	}
	for _, listener := range stuck {
		if holder, ours := c.unixSockets[listener]; ours {
			c.Add(errclass.UnsupportedSocket, "%s does not accept a Unix connection whose client has sent data or closed", holder.title)
		}
	}
	return nil
}

func (d descriptor) isSocket(inode uint32) bool {
	name, _ := os.Readlink(d.link())
	return proc.SocketOf(name) == inode
}

func (d descriptor) awaitsDescriptors() bool {
	count, _ := strconv.Atoi(proc.Field(d.info(), "scm_fds"))
	return count > 0
}

func (d descriptor) receivesCredentials() bool {
	return d.query(func(fd int) (int, error) { return unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSCRED) }) > 0
}
