package network

import (
	"fmt"
	"net/netip"
)

// Tuple names the packets that go one way on a flow.
type Tuple struct {
	Protocol Protocol
	Src, Dst netip.AddrPort
}

// Reverse names the packets that go the other way.
func (t Tuple) Reverse() Tuple { return Tuple{t.Protocol, t.Dst, t.Src} }

func (t Tuple) String() string { return fmt.Sprintf("%s %s to %s", t.Protocol, t.Src, t.Dst) }

// Valid reports whether a packet could have this tuple.
func (t Tuple) Valid() bool {
	src, dst := t.Src.Addr(), t.Dst.Addr()
	return (t.Protocol == TCP || t.Protocol == UDP) && src.IsValid() && src.BitLen() == dst.BitLen() && !src.Is4In6() && !dst.Is4In6()
}

// Protocol is a transport protocol.
type Protocol string

// The protocols whose flows are carried.
const (
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)
