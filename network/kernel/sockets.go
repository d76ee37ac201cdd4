package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// ResetConnections aborts the open TCP connections in the calling thread's namespace. The kernel
// sends each peer a reset with the right sequence number, which NAT on the way accepts too. The
// lock drops those of carried connections.
func ResetConnections() error {
	const unconnected = 1<<unix.BPF_TCP_LISTEN | 1<<unix.BPF_TCP_CLOSE | 1<<unix.BPF_TCP_TIME_WAIT | 1<<BoundInactive
	return WithDiag(func(d Diag) error {
		sockets, err := d.List(unix.IPPROTO_TCP, AllStates&^unconnected)
		if err != nil {
			return err
		}
		for _, s := range slices.DeleteFunc(sockets, Socket.Closing) {
			_, err := d.request(unix.SOCK_DESTROY, netlink.Acknowledge, s, unix.IPPROTO_TCP, AllStates)
			if errors.Is(err, unix.EOPNOTSUPP) && s.State != unix.BPF_TCP_ESTABLISHED {
				continue // older kernels cannot abort what is left of a closed socket
			}
			if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESTALE) {
				return fmt.Errorf("reset a connection of %s (the kernel needs CONFIG_INET_DIAG_DESTROY): %w", s.Local(), err)
			}
		}
		return nil
	})
}

// States of sockets, beyond the usual ones.
const (
	AllStates     = ^uint32(0)
	BoundInactive = 13 // TCP_BOUND_INACTIVE
)

// Diag speaks sock_diag itself, because the netlink package can destroy only IPv4 sockets.
type Diag struct{ conn *netlink.Conn }

// Socket is what socket diagnosis says of one.
type Socket struct {
	family, State byte
	id            [48]byte // struct inet_diag_sockid
	Queued, Inode uint32
}

// DecodeSocket reads a struct inet_diag_msg.
func DecodeSocket(data []byte) Socket {
	return Socket{data[0], data[1], [48]byte(data[4:]), binary.NativeEndian.Uint32(data[56:]), binary.NativeEndian.Uint32(data[68:])}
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

// WithDiag closes the connection afterwards.
func WithDiag(f func(Diag) error) error {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return err
	}
	return errors.Join(f(Diag{conn}), conn.Close())
}

func (d Diag) request(kind netlink.HeaderType, flags netlink.HeaderFlags, s Socket, protocol byte, states uint32) ([]netlink.Message, error) {
	return d.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: kind, Flags: netlink.Request | flags},
		Data:   slices.Concat([]byte{s.family, protocol, 0, 0}, Native32(states), s.id[:]), // struct inet_diag_req_v2
	})
}

// List takes a bit for each state that is wanted.
func (d Diag) List(protocol byte, states uint32) ([]Socket, error) {
	var sockets []Socket
	for _, f := range Families {
		replies, err := d.request(unix.SOCK_DIAG_BY_FAMILY, netlink.Dump, Socket{family: f.Proto}, protocol, states)
		if err != nil {
			return nil, fmt.Errorf("list %s sockets: %w", f.Name, err)
		}
		for _, reply := range replies {
			sockets = append(sockets, DecodeSocket(reply.Data))
		}
	}
	return sockets, nil
}
