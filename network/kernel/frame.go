package kernel

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// The layout of a frame.
const (
	VirtioHeaderSize = 10
	IPOffset         = VirtioHeaderSize + 14
	ipv4HeaderSize   = 20
	ipv6HeaderSize   = 40
)

// Frame is a held packet: a virtio header, then the Ethernet frame.
type Frame []byte

// parse returns the frame's tuple and the offset of its transport header. The tuple is zero for
// a fragment, and for anything but TCP or UDP right after the IP header.
func (f Frame) parse() (network.Tuple, int) {
	if len(f) < IPOffset+ipv4HeaderSize {
		return network.Tuple{}, 0
	}
	ip := f[IPOffset:]
	family, size, number := IPv6, ipv6HeaderSize, ip[6]
	if ip[0]>>4 == 4 {
		family, size, number = IPv4, int(ip[0]&0xF)*4, ip[9]
		if size < ipv4HeaderSize || binary.BigEndian.Uint16(ip[6:])&0x3FFF != 0 {
			return network.Tuple{}, 0
		}
	}
	protocol, known := protocols[number]
	if !known || len(ip) < size+8 || protocol == network.TCP && len(ip) < size+TCPHeaderSize {
		return network.Tuple{}, 0
	}
	t := network.Tuple{Protocol: protocol, Src: Endpoint(ip[family.Saddr:][:family.Size], ip[size:]), Dst: Endpoint(ip[family.Daddr:][:family.Size], ip[size+2:])}
	if !t.Valid() || TupleFamily(t) != family {
		return network.Tuple{}, 0
	}
	return t, IPOffset + size
}

// Tuple is zero for a frame that belongs to no flow that could be carried.
func (f Frame) Tuple() network.Tuple {
	t, _ := f.parse()
	return t
}

// Opens reports whether the frame is a SYN.
func (f Frame) Opens() bool {
	t, transport := f.parse()
	return t.Protocol == network.TCP && f[transport+13]&(FlagSYN|FlagACK|FlagRST) == FlagSYN
}

// Transmission is the same for a segment and its retransmissions.
type Transmission struct {
	tuple     network.Tuple
	seq, size uint32
}

// Transmission returns false unless the frame is a SYN or has TCP data.
func (f Frame) Transmission() (Transmission, bool) {
	t, transport := f.parse()
	if t.Protocol != network.TCP {
		return Transmission{}, false
	}
	size := max(len(f)-transport-int(f[transport+12]>>4)*4, 0)
	return Transmission{t, binary.BigEndian.Uint32(f[transport+4:]), uint32(size)}, f.Opens() || size > 0 && f[transport+13]&^flagPSH == FlagACK
}

// Readdressed returns a copy with other MAC addresses and another tuple, of the same protocol and family.
func (f Frame) Readdressed(to network.Tuple, ethernet []byte) Frame {
	be := binary.BigEndian
	from, transport := f.parse()
	before, after := endpoints(from), endpoints(to)
	addrs := len(after) - 4
	f = slices.Clone(f)
	copy(f[VirtioHeaderSize:], ethernet)
	copy(f[IPOffset+TupleFamily(to).Saddr:], after[:addrs])
	copy(f[transport:], after[addrs:])
	if TupleFamily(to) == IPv4 {
		be.PutUint16(f[IPOffset+10:], ^adjust(^be.Uint16(f[IPOffset+10:]), before[:addrs], after[:addrs]))
	}
	field := f[transport+6:]
	if to.Protocol == network.TCP {
		field = f[transport+16:]
	}
	switch sum := be.Uint16(field); {
	case f[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0: // So far it covers only the pseudo-header.
		be.PutUint16(field, adjust(sum, before[:addrs], after[:addrs]))
	case to.Protocol == network.TCP || sum != 0:
		if sum = ^adjust(^sum, before, after); sum == 0 {
			sum = 0xFFFF
		}
		be.PutUint16(field, sum)
	}
	return f
}

// onesSum is the Internet checksum of an even number of bytes, not yet complemented.
func onesSum(start uint32, data []byte) uint16 {
	for word := range slices.Chunk(data, 2) {
		start += uint32(binary.BigEndian.Uint16(word))
	}
	for start > 0xFFFF {
		start = start>>16 + start&0xFFFF
	}
	return uint16(start)
}

func adjust(sum uint16, before, after []byte) uint16 {
	return onesSum(uint32(sum)+uint32(^onesSum(0, before)), after)
}

// Segment is a TCP segment without options or data.
type Segment struct {
	network.Tuple
	Seq, Ack uint32
	Flags    byte
	Window   uint16
}

// Header returns the TCP header.
func (s Segment) Header() []byte {
	ends := endpoints(s.Tuple)
	addrs, ports := ends[:len(ends)-4], ends[len(ends)-4:]
	header := slices.Concat(ports, Big32(s.Seq), Big32(s.Ack), []byte{TCPHeaderSize / 4 << 4, s.Flags}, Big16(s.Window), make([]byte, 4))
	binary.BigEndian.PutUint16(header[16:], ^onesSum(unix.IPPROTO_TCP+TCPHeaderSize, slices.Concat(addrs, header)))
	return header
}

// Send needs a socket of IPPROTO_RAW.
func (s Segment) Send(fd int) error {
	return sendPacket(fd, s.Src.Addr(), s.Dst.Addr(), unix.IPPROTO_TCP, s.Header())
}

// Bounce tells the segment's sender, in its receiver's name, that there was no route for it. It needs a socket of IPPROTO_RAW.
func (s Segment) Bounce(fd int) error {
	const unreachable, hostCode, unreachable6 = 3, 1, 1
	from, to := s.Dst.Addr(), s.Src.Addr()
	message := slices.Concat([]byte{unreachable, hostCode, 0, 0, 0, 0, 0, 0}, packet(to, from, unix.IPPROTO_TCP, s.Header()))
	protocol, sum := byte(unix.IPPROTO_ICMP), uint16(0)
	if from.Is6() {
		protocol, message[0], message[1] = unix.IPPROTO_ICMPV6, unreachable6, 0
		sum = onesSum(unix.IPPROTO_ICMPV6+uint32(len(message)), slices.Concat(from.AsSlice(), to.AsSlice()))
	}
	binary.BigEndian.PutUint16(message[2:], ^onesSum(uint32(sum), message))
	return sendPacket(fd, from, to, protocol, message)
}

func packet(src, dst netip.Addr, protocol byte, payload []byte) []byte {
	const hops = 64
	addrs, size := slices.Concat(src.AsSlice(), dst.AsSlice()), uint16(len(payload))
	if dst.Is6() {
		return slices.Concat([]byte{6 << 4, 0, 0, 0}, Big16(size), []byte{protocol, hops}, addrs, payload)
	}
	header := slices.Concat([]byte{4<<4 | ipv4HeaderSize/4, 0}, Big16(ipv4HeaderSize+size), []byte{0, 0, 0, 0, hops, protocol, 0, 0}, addrs)
	binary.BigEndian.PutUint16(header[10:], ^onesSum(0, header))
	return append(header, payload...)
}

func sendPacket(fd int, src, dst netip.Addr, protocol byte, payload []byte) error {
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: dst.As16()}
	if dst.Is4() {
		to = &unix.SockaddrInet4{Addr: dst.As4()}
	}
	return unix.Sendto(fd, packet(src, dst, protocol, payload), unix.MSG_DONTWAIT, to)
}

// TCPHeaderSize is that of one without options.
const TCPHeaderSize = 20
