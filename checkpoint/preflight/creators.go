package preflight

import (
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/namespace"
)

// inspectCreators finds objects that remember who made them, where it matters that a restore makes them as root.
// No interface sets that afterwards.
func (c *commons) inspectCreators(pod checkpoint.Pod) error {
	if !pod.Allowed.Has(v1alpha1.AllowPeerCredentials) {
		for _, inode := range slices.Sorted(maps.Keys(c.unixSockets)) {
			c.inspectPeer(c.unixSockets[inode])
		}
	}
	if pod.Allowed.Has(v1alpha1.AllowIPCCreator) {
		return nil
	}
	pid, err := pod.Containers[0].Bundle.Pid()
	if err != nil {
		return err
	}
	return namespace.Do(fmt.Sprintf("/proc/%d/ns/ipc", pid), func() error {
		// The columns from each of these on are the owner's user and group, and the creator's.
		for kind, owner := range map[string]int{"shm": 7, "msg": 7, "sem": 4} {
			for _, row := range ipcTable(kind) {
				if user, creator := row[owner], row[owner+2]; creator != "0" && creator != user {
					c.Add(v1alpha1.ReasonSysVIPC, "System V object %s %s was made by user %s for user %s, and its maker would lose its rights to it (%s)",
						kind, row[1], creator, user, v1alpha1.AllowIPCCreator.Hint())
				}
			}
		}
		return nil
	})
}

// inspectPeer finds a connection that a listener has accepted from a client other than root.
func (c *commons) inspectPeer(d descriptor) {
	_ = d.borrow(func(fd int) error { // It may have been closed.
		own, ownErr := unix.Getsockname(fd)
		_, peerErr := unix.Getpeername(fd)
		client, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		// x/sys/unix shows no name as "@" or as "", and the kernel shows no credentials as -1.
		if name, is := own.(*unix.SockaddrUnix); is && ownErr == nil && peerErr == nil && err == nil && len(name.Name) > 1 && client.Uid != 0 && client.Uid != ^uint32(0) {
			c.addPassing(v1alpha1.ReasonUnsupportedSocket, "%s has a connection on %q from user %d, whom SO_PEERCRED would show as root (%s)",
				d.title, name.Name, client.Uid, v1alpha1.AllowPeerCredentials.Hint())
		}
		return nil
	})
}
