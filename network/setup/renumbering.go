package setup

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"drover.dev/drover/network/kernel"
)

// renumbering says what stands in the replacement for each thing that is particular to the old pod.
type renumbering struct {
	// addrs has the pod's addresses and its gateways.
	addrs   map[netip.Addr]netip.Addr
	subnets map[netip.Prefix]netip.Prefix
	links   map[uint32]uint32
	// seen has the addresses that were replaced.
	seen map[netip.Addr]bool
}

// addresses replaces addresses at any multiple of four bytes, where registers and C structures have them.
func (r renumbering) addresses(data []byte) {
	for at := 0; at < len(data); at += 4 {
		for old, now := range r.addrs {
			if bytes.HasPrefix(data[at:], old.AsSlice()) {
				at += copy(data[at:], now.AsSlice()) - 4
				r.seen[old] = true
				break
			}
		}
	}
}

func (r renumbering) prefix(addr []byte, bits byte) {
	if now, ok := r.subnets[netip.PrefixFrom(kernel.ToAddr(addr), int(bits))]; ok && now.Bits() == int(bits) {
		copy(addr, now.Addr().AsSlice())
	} else if int(bits) == 8*len(addr) {
		r.addresses(addr)
	}
}

func (r renumbering) link(index []byte) {
	if now, ok := r.links[kernel.Number(binary.NativeEndian, index)]; ok {
		copy(index, kernel.Native32(now))
	}
}
