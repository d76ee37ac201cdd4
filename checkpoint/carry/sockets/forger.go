package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/network/kernel"
)

// forger sends UDP datagrams from any address to this thread's network namespace. It holds a raw socket by family.
type forger map[int]int

func (f forger) close() {
	for _, fd := range f {
		reach.Close(fd)
	}
}

func (f forger) socket(family int) (int, error) {
	const checksumAt = 6
	if fd, has := f[family]; has {
		return fd, nil
	}
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_UDP)
	if err != nil {
		return -1, err
	}
	f[family] = fd
	err = errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, kernel.RepairMark), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, unlimitedBuffer))
	if family == unix.AF_INET {
		return fd, errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1))
	}
	return fd, errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1), unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_CHECKSUM, checksumAt))
}

// send takes the address to which the receiver is bound.
func (f forger) send(d udpDatagram, receiver netip.AddrPort) error {
	const headerBytes = 8
	from, to := d.Sender.Addr(), receiver.Addr()
	if to.IsUnspecified() {
		to = addressFacing(from)
	}
	family, address, control := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.As16()}), unix.PktInfo6(&unix.Inet6Pktinfo{Addr: from.As16()})
	if from.Is4() && to.Is4() {
		family, address, control = unix.AF_INET, &unix.SockaddrInet4{Addr: to.As4()}, unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: from.As4()})
	}
	for _, field := range d.Fields {
		control = append(control, field.control()...)
	}
	header, _ := binary.Append(nil, binary.BigEndian, []uint16{d.Sender.Port(), receiver.Port(), uint16(headerBytes + len(d.Data)), 0})
	fd, err := f.socket(family)
	if err == nil {
		err = unix.Sendmsg(fd, slices.Concat(header, d.Data), control, address, 0)
	}
	if err != nil {
		return fmt.Errorf("from %s to %s: %w", d.Sender, to, err)
	}
	return nil
}

func (h headerField) control() []byte {
	message := make([]byte, unix.CmsgSpace(len(h.Value)))
	_, _ = binary.Encode(message, binary.NativeEndian, unix.Cmsghdr{Len: uint64(unix.CmsgLen(len(h.Value))), Level: int32(h.Option.Level), Type: int32(h.Option.Number)})
	copy(message[unix.CmsgLen(0):], h.Value)
	return message
}

// addressFacing returns this namespace's address on the route to a peer. Connecting sends nothing.
func addressFacing(peer netip.Addr) netip.Addr {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, kernel.RepairMark) })
	}}
	if conn, err := dialer.Dial("udp", netip.AddrPortFrom(peer, 1).String()); err == nil {
		defer func() { _ = conn.Close() }()
		return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	}
	if peer.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
