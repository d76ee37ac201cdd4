package address

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

var wearTable = kernel.InetTable("drover-wear-v1")

// oldSandbox is the source that a pod sees on what its old sandbox forwards, which on the wire comes from the very
// address that the pod wears. RFC 7600 and RFC 6666 reserve these to belong to nobody.
var oldSandbox = map[string]netip.Addr{kernel.IPv4.Name: netip.MustParseAddr("192.0.0.8"), kernel.IPv6.Name: netip.MustParseAddr("100::8")}

var notFromLoopback = kernel.MetaIsNot(expr.MetaKeyIIF, kernel.Native32(kernel.LoopbackIndex))

// Outfit holds the addresses that a pod wears, by the present ones that stand for them on the wire.
type Outfit map[netip.Addr]netip.Addr

// Inner returns what the pod's own conntrack, firewall and sockets see in place of an address.
func (o Outfit) Inner(addr netip.Addr) netip.Addr { return cmp.Or(o[addr], addr) }

// Outer undoes Inner.
func (o Outfit) Outer(addr netip.Addr) netip.Addr {
	for present, worn := range o {
		if worn == addr {
			return present
		}
	}
	return addr
}

// Inside is the pod as it sees itself.
func (o Outfit) Inside(pod network.Pod) network.Pod {
	pod.Addrs = kernel.Collect(pod.Addrs, o.Inner)
	return pod
}

// Arriving returns a tuple from the wire as it is inside the pod.
func (o Outfit) Arriving(t network.Tuple) network.Tuple {
	t.Dst = netip.AddrPortFrom(o.Inner(t.Dst.Addr()), t.Dst.Port())
	return t
}

// Worn reads the calling thread's namespace, which has the present addresses.
func Worn(present []netip.Addr) (Outfit, error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	outfit := Outfit{}
	for _, a := range assigned {
		addr := kernel.ToAddr(a.IP)
		now, hasFamily := kernel.SameFamily(present, addr)
		if bits, _ := a.Mask.Size(); hasFamily && bits == addr.BitLen() && a.Flags&unix.IFA_F_NOPREFIXROUTE != 0 &&
			a.LinkIndex != kernel.LoopbackIndex && !slices.Contains(present, addr) {
			outfit[now] = addr
		}
	}
	return outfit, err
}

// OutfitOf is Worn from outside the pod.
func OutfitOf(pod network.Pod) (outfit Outfit, err error) {
	err = pod.Enter(func() error { outfit, err = Worn(pod.Addrs); return err })
	return outfit, err
}

// Wear makes earlier addresses, at most one of each family, the pod's own again in all that it can see: they are its
// link's first, the source of its new connections and the destination of what arrives. Each packet gets the present
// address as it leaves. A socket that is bound to the present address, as a restarted container's is, works too.
// It may be repeated, and must be after the pod's routes were replaced.
func Wear(pod network.Pod, kept []netip.Addr) error {
	outfit := Outfit{}
	for _, addr := range kept {
		now, ok := kernel.SameFamily(pod.Addrs, addr)
		if !ok {
			return fmt.Errorf("the pod has no %s address to stand for %s", kernel.FamilyOf(addr).Name, addr)
		} else if now != addr {
			outfit[now] = addr
		}
	}
	if len(outfit) == 0 {
		return nil
	}
	err := network.CheckAddrs(kept)
	if err == nil {
		err = pod.Enter(outfit.putOn)
	}
	if err != nil {
		return fmt.Errorf("give the pod its earlier addresses: %w", err)
	}
	return nil
}

func (o Outfit) putOn() error {
	for present, worn := range o {
		if err := putFirst(worn, present); err != nil {
			return fmt.Errorf("%s: %w", worn, err)
		}
	}
	return kernel.WithNftables(func(conn *nftables.Conn) error {
		o.addRules(conn)
		return conn.Flush()
	})
}

func putFirst(worn, present netip.Addr) error {
	links, err := kernel.LinksWith([]netip.Addr{present})
	if err != nil {
		return err
	}
	link, family := links[0], int(kernel.FamilyOf(worn).Proto)
	assigned, addrErr := netlink.AddrList(link, family)
	routes, err := netlink.RouteListFiltered(family, &netlink.Route{LinkIndex: link.Attrs().Index}, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
	if err := errors.Join(err, addrErr); err != nil {
		return err
	}
	given := assigned[slices.IndexFunc(assigned, func(a netlink.Addr) bool { return kernel.ToAddr(a.IP) == present })]
	own := &netlink.Addr{IPNet: kernel.HostNet(worn), Flags: unix.IFA_F_NOPREFIXROUTE}
	if worn.Is6() {
		// The newest address is listed first, and a deprecated one is no source.
		own.Flags, given.PreferedLft = own.Flags|unix.IFA_F_NODAD, 0
		return errors.Join(netlink.AddrReplace(link, own), netlink.AddrReplace(link, &given))
	}
	// The oldest is listed first.
	if kernel.ToAddr(assigned[0].IP) != worn {
		if err := errors.Join(netlink.AddrReplace(link, own), netlink.AddrDel(link, &given), netlink.AddrAdd(link, &given)); err != nil {
			return err
		}
	}
	// A gateway must be reachable before it is used.
	slices.SortStableFunc(routes, func(a, b netlink.Route) int { return cmp.Compare(len(a.Gw), len(b.Gw)) })
	for _, route := range routes {
		if route.Type == unix.RTN_UNICAST && (route.Src == nil || kernel.ToAddr(route.Src) == present) {
			route.Src, route.Flags = worn.AsSlice(), route.Flags&unix.RTNH_F_ONLINK
			if err := netlink.RouteReplace(&route); err != nil {
				return fmt.Errorf("make it the source of the route to %s: %w", route.Dst, err)
			}
		}
	}
	return nil
}

// addRules translates without state, outside all of the pod's conntrack and NAT, so that SO_ORIGINAL_DST too gives what is worn.
func (o Outfit) addRules(conn *nftables.Conn) {
	conn.FlushTable(conn.AddTable(wearTable))
	// The first comes right after defragmentation, and the last after source NAT.
	in := kernel.AddChain(conn, wearTable, "in", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -390)
	loop := kernel.AddChain(conn, wearTable, "loopback", nftables.ChainTypeFilter, nftables.ChainHookOutput, -310)
	out := kernel.AddChain(conn, wearTable, "out", nftables.ChainTypeFilter, nftables.ChainHookPostrouting, 200)
	dress := kernel.Chain{Conn: conn, Chain: conn.AddChain(&nftables.Chain{Table: wearTable, Name: "dress"})}
	toDress := kernel.Clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: dress.Name}}
	// No packet gets this far. A rule about conntrack turns defragmentation on, without which no socket can be looked up.
	defer dress.Rule(kernel.Travels(0))
	out.Rule(toLoopback, kernel.Accept)
	// Bulk traffic meets as few rules as can be.
	for present, worn := range o {
		f := kernel.FamilyOf(worn)
		in.Rule(kernel.SourceIs(worn), notFromLoopback, Rewrite(f.Saddr, oldSandbox[f.Name]))
		out.Rule(kernel.DestinationIs(oldSandbox[f.Name]), Rewrite(f.Daddr, worn))
		dress.Rule(kernel.IsTCP, f.Matches(), Rewrite(f.Daddr, worn), kernel.Accept)
		out.Rule(kernel.IsTCP, kernel.SourceIs(worn), Rewrite(f.Saddr, present), kernel.Accept)
	}
	for present, worn := range o {
		f, forPresent := kernel.FamilyOf(worn), kernel.DestinationIs(present)
		in.Rule(fromLoopback, forPresent, takesAnyAddress, kernel.Accept)
		in.Rule(forPresent, takesAnyAddress, toDress)
		in.Rule(forPresent, hasSocket, kernel.Accept)
		in.Rule(forPresent, toDress)
		for _, isError := range icmpErrors(f) {
			dress.Rule(isError, rewriteQuoted(f.Saddr, present, worn))
			out.Rule(isError, rewriteQuoted(f.Daddr, worn, present))
			loop.Rule(forPresent, isError, rewriteQuoted(f.Daddr, worn, present))
		}
		dress.Rule(f.Matches(), Rewrite(f.Daddr, worn), kernel.Accept)
		out.Rule(kernel.SourceIs(worn), Rewrite(f.Saddr, present))
		// An exec has the present address in its environment, and may dial that.
		loop.Rule(kernel.SourceIs(worn), forPresent, kernel.Notrack, Rewrite(f.Saddr, present))
	}
}

// icmpErrors match the messages that quote a packet's header.
func icmpErrors(f kernel.Family) []kernel.Clause {
	protocol, types := byte(unix.IPPROTO_ICMP), [][2]byte{{3, 3}, {11, 12}}
	if f == kernel.IPv6 {
		protocol, types = unix.IPPROTO_ICMPV6, [][2]byte{{1, 4}}
	}
	return kernel.Collect(types, func(span [2]byte) kernel.Clause {
		return append(kernel.MetaIs(expr.MetaKeyL4PROTO, []byte{protocol}),
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1},
			&expr.Range{Register: 1, Op: expr.CmpOpEq, FromData: span[:1], ToData: span[1:]})
	})
}

// rewriteQuoted replaces an address at offset in the header that an ICMP error quotes.
func rewriteQuoted(offset uint32, from, to netip.Addr) kernel.Clause {
	const quoteAt, checksumAt = 8, 2
	size := kernel.FamilyOf(to).Size
	return kernel.Clause{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: quoteAt + offset, Len: size}, kernel.Equals(from.AsSlice()),
		&expr.Immediate{Register: 1, Data: to.AsSlice()},
		&expr.Payload{
			OperationType: expr.PayloadWrite, SourceRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: quoteAt + offset, Len: size,
			CsumType: expr.CsumTypeInet, CsumOffset: checksumAt,
		},
	}
}
