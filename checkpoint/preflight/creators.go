package preflight

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// inspectCreators finds objects that remember who made them, where it matters that a restore makes them as root.
// No interface sets that afterwards.
func (c *commons) inspectCreators(pod checkpoint.Pod) error {
	if !pod.Allowed.Has(allow.PeerCredentials) && len(c.unixSockets) > 0 {
		sockets, err := pod.UnixSockets()
		if err != nil {
			return err
		}
		for _, inode := range slices.Sorted(maps.Keys(c.unixSockets)) {
			c.inspectPeer(c.unixSockets[inode])
			c.inspectWaiting(sockets[inode].Waiting)
		}
	}
	if pod.Allowed.Has(allow.IPCCreator) {
		return nil
	}
	pid, err := pod.Containers[0].Bundle.Pid()
	if err != nil {
		return err
	}
	return proc.InNamespace(fmt.Sprintf("/proc/%d/ns/ipc", pid), func() error {
		// The columns from each of these on are the owner's user and group, and the creator's.
		for kind, owner := range map[string]int{"shm": 7, "msg": 7, "sem": 4} {
			for _, row := range ipcTable(kind) {
				if user, creator := row[owner], row[owner+2]; creator != "0" && creator != user {
					c.Add(errclass.SysVIPC, "System V object %s %s was made by user %s for user %s, and its maker would lose its rights to it (%s)",
						kind, row[1], creator, user, allow.IPCCreator.Hint())
				}
			}
		}
		return nil
	})
}

// inspectPeer finds a connection that a listener has accepted from a client other than root, and a pair of sockets
// that such a user has made for another.
func (c *commons) inspectPeer(d descriptor) {
	_ = d.borrow(func(fd int) error { // It may have been closed.
		own, ownErr := unix.Getsockname(fd)
		other, peerErr := unix.Getpeername(fd)
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		// The kernel shows no credentials as -1.
		if err := errors.Join(ownErr, peerErr, err); err != nil || peer.Uid == 0 || peer.Uid == ^uint32(0) {
			return err
		}
		hint := allow.PeerCredentials.Hint()
		if name := unixName(own); name != "" {
			c.addPassing(errclass.UnsupportedSocket, "%s has a connection on %q from user %d, whom SO_PEERCRED would show as root (%s)", d.title, name, peer.Uid, hint)
		} else if unixName(other) == "" && !d.isUser(peer.Uid) {
			c.addPassing(errclass.UnsupportedSocket, "%s has a socket pair from user %d, whom SO_PEERCRED would show as root (%s)", d.title, peer.Uid, hint)
		}
		return nil
	})
}

// inspectWaiting finds a client other than root that a listener has yet to accept.
func (c *commons) inspectWaiting(clients []uint32) {
	for _, client := range clients {
		var made unix.Stat_t
		if d, ours := c.unixSockets[client]; ours && (!d.isUser(0) || unix.Stat(d.link(), &made) == nil && made.Uid != 0) {
			c.addPassing(errclass.UnsupportedSocket, "%s has a Unix connection that is not accepted yet, and SO_PEERCRED would show it as root (%s)", d.title, allow.PeerCredentials.Hint())
		}
	}
}

// unixName returns "" for a socket without a name, which x/sys/unix may show as "@".
func unixName(address unix.Sockaddr) string {
	if named, is := address.(*unix.SockaddrUnix); is && named.Name != "@" {
		return named.Name
	}
	return ""
}

// isUser reports whether the process acts as that user, or has ended.
func (p process) isUser(uid uint32) bool {
	status, err := proc.StatusOf(p.PID)
	_, effective := status.User()
	return err != nil || effective == uid
}
