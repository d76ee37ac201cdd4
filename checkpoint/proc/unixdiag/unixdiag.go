// Package unixdiag lists the Unix sockets of a network namespace. The netlink
// library's own list lacks the connections that wait at a listener.
package unixdiag

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/network/kernel"
)

// Socket is one Unix socket.
type Socket struct {
	Listens bool
	// Peer is the inode of the socket that it is connected to, or 0.
	Peer uint32
	// Waiting holds the inodes of the clients that a listener has not accepted yet,
	// with 0 for one that has closed.
	Waiting []uint32
	// Unread is queued for it, and Unreceived is how much of what it has sent is still queued.
	Unread, Unreceived uint32
}

// Sockets holds sockets by inode.
type Sockets map[uint32]Socket

// Of lists the sockets in the network namespace of a process.
func Of(pid int) (Sockets, error) {
	const headerSize, peer, waiting, lengths = 16, 2, 3, 4 // UNIX_DIAG_PEER, _ICONS and _RQLEN
	// This is a struct unix_diag_req.
	query := slices.Concat([]byte{unix.AF_UNIX, 0, 0, 0}, kernel.Native32(kernel.AllStates), make([]byte, 4), kernel.Native32(1<<peer|1<<waiting|1<<lengths), make([]byte, 8))
	var messages [][]byte
	err := proc.InNamespace(fmt.Sprintf("/proc/%d/ns/net", pid), func() (err error) { messages, err = kernel.Diagnose(query); return err })
	if err != nil {
		return nil, fmt.Errorf("list Unix sockets: %w", err)
	}
	sockets, number := Sockets{}, binary.NativeEndian.Uint32
	for _, message := range messages {
		socket := Socket{Listens: message[2] == unix.BPF_TCP_LISTEN}
		for kind, value := range kernel.Attributes(message[headerSize:]) {
			switch kind {
			case peer:
				socket.Peer = number(value)
			case waiting:
				socket.Waiting = kernel.Collect(slices.Collect(slices.Chunk(value, 4)), number)
			case lengths:
				socket.Unread, socket.Unreceived = number(value), number(value[4:])
			}
		}
		sockets[number(message[4:])] = socket
	}
	return sockets, nil
}

// AnyListens reports whether there is a listener.
func (s Sockets) AnyListens() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(s)), func(socket Socket) bool { return socket.Listens })
}

// Connected returns the sockets that have a peer.
func (s Sockets) Connected() (inodes []uint32) {
	for inode, socket := range s {
		if socket.Peer != 0 {
			inodes = append(inodes, inode)
		}
	}
	return inodes
}

// Backlogged returns the listeners with a waiting client that has sent something
// or closed. The kernel shows such a connection to nobody before it is accepted,
// so CRIU cannot dump it.
func (s Sockets) Backlogged() (inodes []uint32) {
	for inode, socket := range s {
		if slices.ContainsFunc(socket.Waiting, func(client uint32) bool { return client == 0 || s[client].Unreceived > 0 }) {
			inodes = append(inodes, inode)
		}
	}
	return inodes
}
