package kernel

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// TupleFamily returns that of its addresses.
func TupleFamily(t network.Tuple) Family { return FamilyOf(t.Src.Addr()) }

func protocolNumber(p network.Protocol) byte {
	if p == network.TCP {
		return unix.IPPROTO_TCP
	}
	return unix.IPPROTO_UDP
}

var protocols = map[byte]network.Protocol{unix.IPPROTO_TCP: network.TCP, unix.IPPROTO_UDP: network.UDP}

// Big16 encodes in network order.
func Big16(v uint16) []byte { return binary.BigEndian.AppendUint16(nil, v) }

// Big32 encodes in network order.
func Big32(v uint32) []byte { return binary.BigEndian.AppendUint32(nil, v) }

// endpoints is the tuple as headers hold it: both addresses, then both ports.
func endpoints(t network.Tuple) []byte {
	return slices.Concat(t.Src.Addr().AsSlice(), t.Dst.Addr().AsSlice(), Big16(t.Src.Port()), Big16(t.Dst.Port()))
}

// Endpoint decodes both from network order.
func Endpoint(addr, port []byte) netip.AddrPort {
	return netip.AddrPortFrom(ToAddr(addr), binary.BigEndian.Uint16(port))
}

// Collect maps a slice.
func Collect[From, To any](from []From, f func(From) To) []To {
	to := make([]To, len(from))
	for i, each := range from {
		to[i] = f(each)
	}
	return to
}
