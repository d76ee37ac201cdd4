package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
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
	diag, err := OpenBatcher(unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return nil, err
	}
	defer diag.Close()
	return diag.Dump(Request{Kind: unix.SOCK_DIAG_BY_FAMILY, Data: query})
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
	diag, err := OpenBatcher(unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return err
	}
	defer diag.Close()
	sockets = slices.DeleteFunc(sockets, Socket.Closing)
	answers, err := diag.Do(Collect(sockets, func(s Socket) Request { return s.request(unix.SOCK_DESTROY, unix.IPPROTO_TCP, 0, AllStates) }))
	for i, a := range answers {
		// Older kernels cannot abort what is left of a closed socket.
		spared := errors.Is(a.Err, unix.EOPNOTSUPP) && sockets[i].State != unix.BPF_TCP_ESTABLISHED
		if a.Err != nil && !spared && !errors.Is(a.Err, unix.ENOENT) && !errors.Is(a.Err, unix.ESTALE) {
			return fmt.Errorf("reset a connection of %s (the kernel needs CONFIG_INET_DIAG_DESTROY): %w", sockets[i].Local(), a.Err)
		}
	}
	return err
}
