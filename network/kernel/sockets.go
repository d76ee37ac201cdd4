package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// States of sockets, beyond the usual ones.
const (
	AllStates     = ^uint32(0)
	BoundInactive = 13 // TCP_BOUND_INACTIVE
)

// Socket is what socket diagnosis says of one.
type Socket struct {
	family, State byte
	id            [48]byte // struct inet_diag_sockid
	Queued, Inode uint32
	// Attributes has what else the kernel says of it.
	Attributes []byte
}

// DecodeSocket reads a struct inet_diag_msg.
func DecodeSocket(data []byte) Socket {
	return Socket{data[0], data[1], [48]byte(data[4:]), binary.NativeEndian.Uint32(data[56:]), binary.NativeEndian.Uint32(data[68:]), data[72:]}
}

// Local is its own end.
func (s Socket) Local() netip.AddrPort { return s.endpoint(s.id[4:20], s.id[0:]) }

// Remote is its peer's end.
func (s Socket) Remote() netip.AddrPort { return s.endpoint(s.id[20:36], s.id[2:]) }

func (s Socket) endpoint(addr, port []byte) netip.AddrPort {
	if s.family == unix.AF_INET {
		addr = addr[:4]
	}
	return Endpoint(addr, port)
}

// Closing reports whether the program has closed the socket, and left the rest to the kernel.
func (s Socket) Closing() bool {
	const states = 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_FIN_WAIT2 | 1<<unix.BPF_TCP_CLOSING | 1<<unix.BPF_TCP_LAST_ACK
	return s.Inode == 0 && states&(1<<uint32(s.State)) != 0
}

func (s Socket) request(kind uint16, protocol, extensions byte, states uint32) Request {
	return Request{kind, 0, slices.Concat([]byte{s.family, protocol, extensions, 0}, Native32(states), s.id[:])} // struct inet_diag_req_v2
}

// Diagnose makes one request for a list of the sockets in the calling thread's namespace.
func Diagnose(query []byte) ([][]byte, error) {
	return Dump(unix.NETLINK_SOCK_DIAG, Request{Kind: unix.SOCK_DIAG_BY_FAMILY, Data: query})
}

// ListSockets takes a bit for each state that is wanted, and one for each extension, if any.
func ListSockets(protocol byte, states uint32, extensions byte) (sockets []Socket, err error) {
	for _, f := range Families {
		replies, err := Diagnose(Socket{family: f.Proto}.request(0, protocol, extensions, states).Data)
		if err != nil {
			return nil, fmt.Errorf("list %s sockets: %w", f.Name, err)
		}
		sockets = append(sockets, Collect(replies, DecodeSocket)...)
	}
	return sockets, nil
}

// ResetConnections aborts the open TCP connections in the calling thread's namespace. The kernel
// sends each peer a reset with the right sequence number, which NAT on the way accepts too. The
// lock drops those of carried connections.
func ResetConnections() error {
	const unconnected = 1<<unix.BPF_TCP_LISTEN | 1<<unix.BPF_TCP_CLOSE | 1<<unix.BPF_TCP_TIME_WAIT | 1<<BoundInactive
	sockets, err := ListSockets(unix.IPPROTO_TCP, AllStates&^unconnected, 0)
	if err != nil {
		return err
	}
	return destroy(slices.DeleteFunc(sockets, Socket.Closing))
}

// destroy names each socket by its cookie. Without one, the kernel takes the listener if the connection has ended since.
func destroy(sockets []Socket) error {
	answers, err := Do(unix.NETLINK_SOCK_DIAG, Collect(sockets, func(s Socket) Request { return s.request(unix.SOCK_DESTROY, unix.IPPROTO_TCP, 0, AllStates) }))
	for i, a := range answers {
		// Older kernels cannot abort what is left of a closed socket.
		spared := errors.Is(a.Err, unix.EOPNOTSUPP) && sockets[i].State != unix.BPF_TCP_ESTABLISHED
		if a.Err != nil && !spared && !missed(a) {
			return fmt.Errorf("reset a connection of %s (the kernel needs CONFIG_INET_DIAG_DESTROY): %w", sockets[i].Local(), a.Err)
		}
	}
	return err
}

// missed reports whether a request found no connection. EINVAL is the answer of an MPTCP listener in its place.
func missed(a Answer) bool {
	return errors.Is(a.Err, unix.ENOENT) || errors.Is(a.Err, unix.ESTALE) || errors.Is(a.Err, unix.EINVAL)
}

// DiagRequest asks for the socket that sends t. For UDP the kernel wants the two ends swapped.
func DiagRequest(t network.Tuple) Request {
	if t.Protocol == network.UDP {
		t = t.Reverse()
	}
	var src, dst [16]byte
	copy(src[:], t.Src.Addr().AsSlice())
	copy(dst[:], t.Dst.Addr().AsSlice())
	const noCookie = ^uint32(0)
	return Request{unix.SOCK_DIAG_BY_FAMILY, 0, slices.Concat([]byte{TupleFamily(t).Proto, protocolNumber(t.Protocol), 0, 0}, Native32(AllStates),
		Big16(t.Src.Port()), Big16(t.Dst.Port()), src[:], dst[:], Native32(0), Native32(noCookie), Native32(noCookie))}
}

// Presence is what a namespace has for a flow.
type Presence int

// What a tuple can belong to.
const (
	NoSocket Presence = iota
	// UnconnectedSocket is a UDP socket that takes the flow's datagrams among others.
	UnconnectedSocket
	ConnectedSocket
)

// FindSockets looks up the socket that sends each tuple.
func FindSockets(tuples []network.Tuple) ([]Presence, error) {
	found, _, err := lookUp(tuples)
	return found, err
}

// lookUp also returns the TCP connections among them.
func lookUp(tuples []network.Tuple) (found []Presence, connections []Socket, err error) {
	answers, err := Do(unix.NETLINK_SOCK_DIAG, Collect(tuples, DiagRequest))
	found = make([]Presence, len(tuples))
	for i, a := range answers {
		switch {
		case missed(a):
		case len(a.Messages) == 0:
			return nil, nil, fmt.Errorf("look up the socket of %s: %w", tuples[i], a.Err)
		case DecodeSocket(a.Messages[0]).Remote() == tuples[i].Dst:
			found[i] = ConnectedSocket
			if tuples[i].Protocol == network.TCP {
				connections = append(connections, DecodeSocket(a.Messages[0]))
			}
		case tuples[i].Protocol == network.UDP:
			found[i] = UnconnectedSocket
		}
	}
	return found, connections, err
}

// Abort ends the TCP connections that send the tuples.
func Abort(tuples []network.Tuple) error {
	_, connections, err := lookUp(tuples)
	if err != nil {
		return err
	}
	return destroy(connections)
}
