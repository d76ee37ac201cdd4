// Package unixdiag lists the Unix sockets of a network namespace. The netlink
// library's own list lacks the connections that wait at a listener.
package unixdiag

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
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

// request is struct unix_diag_req.
type request [24]byte

func (r request) Len() int          { return len(r) }
func (r request) Serialize() []byte { return r[:] }

// Of lists the sockets in the network namespace of a process.
func Of(pid int) (Sockets, error) {
	const allStates, headerSize = ^uint32(0), 16
	query := request{unix.AF_UNIX}
	binary.NativeEndian.PutUint32(query[4:], allStates)
	binary.NativeEndian.PutUint32(query[12:], 1<<netlink.UNIX_DIAG_PEER|1<<netlink.UNIX_DIAG_ICONS|1<<netlink.UNIX_DIAG_RQLEN)
	var messages [][]byte
	err := proc.InNamespace(fmt.Sprintf("/proc/%d/ns/net", pid), func() (err error) {
		dump := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
		dump.AddData(query)
		messages, err = dump.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
		return err
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list Unix sockets: %w", err)
	}
	sockets := Sockets{}
	for _, message := range messages {
		attributes, err := nl.ParseRouteAttr(message[headerSize:])
		if err != nil {
			return nil, fmt.Errorf("list Unix sockets: %w", err)
		}
		socket := Socket{Listens: message[2] == netlink.TCP_LISTEN}
		for _, attribute := range attributes {
			switch attribute.Attr.Type {
			case netlink.UNIX_DIAG_PEER:
				socket.Peer = binary.NativeEndian.Uint32(attribute.Value)
			case netlink.UNIX_DIAG_ICONS:
				for inode := range slices.Chunk(attribute.Value, 4) {
					socket.Waiting = append(socket.Waiting, binary.NativeEndian.Uint32(inode))
				}
			case netlink.UNIX_DIAG_RQLEN:
				socket.Unread, socket.Unreceived = binary.NativeEndian.Uint32(attribute.Value), binary.NativeEndian.Uint32(attribute.Value[4:])
			}
		}
		sockets[binary.NativeEndian.Uint32(message[4:])] = socket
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
