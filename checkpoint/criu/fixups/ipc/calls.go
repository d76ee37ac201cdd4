package ipc

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// openSocketFile is SIOCUNIXFILE, which opens the file that a socket is bound to.
const openSocketFile = 0x89e0

// call is a one-way connection to a named socket: that of a datagram client, or
// one that a listener has not accepted yet. Its client is restored unconnected.
type call struct{ client, server end }

// connect connects the restored client to the restored server.
func (c call) connect(restored restoredContainers) error {
	client, err := restored.borrow(c.client.container, c.client.entry.GetId())
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(client) }()
	name := string(c.server.entry.GetName())
	if len(name) > 0 && name[0] != 0 {
		// The path means something only in the server's container, if it still exists.
		server, err := restored.borrow(c.server.container, c.server.entry.GetId())
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(server) }()
		file, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(server), openSocketFile, 0)
		if errno != 0 {
			return errno
		}
		defer func() { _ = unix.Close(int(file)) }()
		name = fmt.Sprint("/proc/self/fd/", file)
	}
	return unix.Connect(client, &unix.SockaddrUnix{Name: name})
}
