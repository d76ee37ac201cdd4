// Package address gives a moved pod its earlier addresses. One that it wears is its own in every respect. One that
// it has adopted only serves the sockets that were bound to it.
package address

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// The routing of adopted addresses.
const (
	// AwayMask also lets repair packets reach an adopted address, by one bit of their mark.
	AwayMask = kernel.AdoptedMark | kernel.RepairMark&0x100
	// The rule that routes an adopted address away must come before the local table's, which
	// therefore moves down from priority 0.
	AdoptedRulePriority = 1
	LocalRulePriority   = 2
)

var adoptTable = kernel.InetTable("drover-adopt-v1")

// Adopt lets the pod's sockets be bound to addresses that it had before a move. Such a
// socket receives what is sent to its port at the pod's present address, and sends from there.
// In every other respect the old address belongs to whoever has it now: the pod does not claim
// it on the link or choose it as a source, and what the pod sends to it leaves the pod.
// It comes after Wear. Calls add up, and the effect lasts as long as the namespace.
// hasFirewall is called inside that namespace.
func Adopt(pod network.Pod, old []netip.Addr, hasFirewall func() (bool, error)) error {
	outfit, err := OutfitOf(pod)
	for _, addr := range old {
		// Its connections need it only to be restored, and are then reset.
		if kernel.IsEgressOnly(addr) {
			err = errors.Join(err, pod.Enter(func() error { return assignToLoopback(addr, nil) }))
		}
	}
	old = slices.DeleteFunc(slices.Clone(old), func(a netip.Addr) bool { return kernel.IsEgressOnly(a) || slices.Contains(pod.Addrs, outfit.Outer(a)) })
	if len(old) == 0 {
		return err
	}
	err = errors.Join(err, pod.CheckAddrs(), network.CheckAddrs(old))
	for _, addr := range old {
		if _, ok := kernel.SameFamily(pod.Addrs, addr); !ok {
			err = errors.Join(err, fmt.Errorf("the pod has no %s address to stand for %s", kernel.FamilyOf(addr).Name, addr))
		}
	}
	if err == nil {
		if len(outfit) > 0 {
			// SO_ORIGINAL_DST needs conntrack as a firewall does.
			hasFirewall = func() (bool, error) { return true, nil }
		}
		err = pod.Enter(func() error { return adopt(outfit.Inside(pod), old, hasFirewall) })
	}
	if err != nil {
		return fmt.Errorf("adopt the previous addresses: %w", err)
	}
	return nil
}

func adopt(pod network.Pod, old []netip.Addr, hasFirewall func() (bool, error)) error {
	links, err := kernel.LinksWith(pod.Addrs)
	if err != nil {
		return err
	}
	for _, addr := range old {
		if err := routeAway(addr); err != nil {
			return fmt.Errorf("route %s: %w", addr, err)
		}
		if err := assignToLoopback(addr, links); err != nil {
			return fmt.Errorf("assign %s: %w", addr, err)
		}
	}
	firewalled, err := hasFirewall()
	if err != nil {
		return err
	}
	return InstallAdoptRules(pod, firewalled)
}

// InstallAdoptRules spares loopback traffic the cost of conntrack, unless a firewall of the pod may need it.
// It takes the pod as that sees itself.
func InstallAdoptRules(pod network.Pod, trackLoopback bool) error {
	adopted, err := AdoptedAddresses()
	if err != nil || len(adopted) == 0 {
		return err
	}
	return kernel.WithNftables(func(conn *nftables.Conn) error {
		addAdoptRules(conn, pod.Addrs, adopted, trackLoopback)
		return conn.Flush()
	})
}

func routeAway(addr netip.Addr) error {
	rule := func(priority, table int) *netlink.Rule {
		r := netlink.NewRule()
		r.Family, r.Priority, r.Table = int(kernel.FamilyOf(addr).Proto), priority, table
		return r
	}
	away := rule(AdoptedRulePriority, unix.RT_TABLE_MAIN)
	away.Dst, away.Mask = kernel.HostNet(addr), new(uint32(AwayMask))
	// What comes from a loopback address cannot leave the pod. It is for a socket from before the move.
	staying := rule(AdoptedRulePriority, unix.RT_TABLE_LOCAL)
	staying.Src = &net.IPNet{IP: kernel.FamilyOf(addr).Loopback.Addr().AsSlice(), Mask: net.CIDRMask(kernel.FamilyOf(addr).Loopback.Bits(), addr.BitLen())}
	for _, r := range []*netlink.Rule{staying, away, rule(LocalRulePriority, unix.RT_TABLE_LOCAL)} {
		if err := netlink.RuleAdd(r); err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
	// The kernel takes priority 0 to mean any, so the rule is told apart by who made it.
	original := rule(0, unix.RT_TABLE_LOCAL)
	original.Protocol = unix.RTPROT_KERNEL
	if err := netlink.RuleDel(original); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func assignToLoopback(addr netip.Addr, links []netlink.Link) error {
	// Host scope keeps an IPv4 address from being chosen as a source; IPv6 needs the setting.
	assigned := &netlink.Addr{IPNet: kernel.HostNet(addr), Scope: unix.RT_SCOPE_HOST}
	if addr.Is6() {
		assigned.Flags = unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE
		for _, link := range links {
			if err := kernel.SetSysctl("ipv6/conf/"+link.Attrs().Name+"/use_oif_addrs_only", "1"); err != nil {
				return err
			}
		}
	}
	return netlink.AddrReplace(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: kernel.LoopbackIndex, Name: "lo"}}, assigned)
}

// AdoptedAddresses reads the calling thread's namespace.
func AdoptedAddresses() ([]netip.Addr, error) {
	rules, err := netlink.RuleList(netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	var addrs []netip.Addr
	for _, r := range rules {
		if r.Priority == AdoptedRulePriority && r.Dst != nil && r.Mask != nil && *r.Mask == AwayMask {
			addrs = append(addrs, kernel.ToAddr(r.Dst.IP))
		}
	}
	return addrs, nil
}

var (
	toLoopback   = kernel.MetaIs(expr.MetaKeyOIF, kernel.Native32(kernel.LoopbackIndex))
	fromLoopback = kernel.MetaIs(expr.MetaKeyIIF, kernel.Native32(kernel.LoopbackIndex))
	// takesAnyAddress matches a packet whose socket is bound to no address.
	takesAnyAddress = kernel.Clause{&expr.Socket{Key: expr.SocketKeyWildcard, Register: 1}, kernel.Equals([]byte{1})}
	// Unlike the wildcard key, this one also matches half-open and closing connections.
	hasSocket = kernel.Clause{&expr.Socket{Key: expr.SocketKeyTransparent, Register: 1}, &expr.Cmp{Register: 1, Op: expr.CmpOpLte, Data: []byte{1}}}
)

// addAdoptRules translates a packet only if a socket is bound to the old address for it, since a
// restarted container binds to the present one. A rule can look a socket up by the packet's own
// header alone, so each writes the old address there, looks, and puts the present one back.
func addAdoptRules(conn *nftables.Conn, present, adopted []netip.Addr, trackLoopback bool) {
	conn.FlushTable(conn.AddTable(adoptTable))
	filter, nat := nftables.ChainTypeFilter, nftables.ChainTypeNAT
	dnat := kernel.AddChain(conn, adoptTable, "dnat", nat, nftables.ChainHookPrerouting, kernel.AfterOwnChains)
	deliver := kernel.AddChain(conn, adoptTable, "deliver", filter, nftables.ChainHookPrerouting, kernel.AfterOwnChains)
	snat := kernel.AddChain(conn, adoptTable, "snat", nat, nftables.ChainHookPostrouting, kernel.AfterOwnChains)
	// Inside the pod, NAT is decided on output, where the receiving socket cannot be looked up.
	// So each loopback packet is rewritten on its own, unknown to conntrack.
	loopOut := kernel.AddChain(conn, adoptTable, "loopback-out", filter, nftables.ChainHookOutput, -300)
	loopIn := kernel.AddChain(conn, adoptTable, "loopback-in", filter, nftables.ChainHookPrerouting, -300)
	if !trackLoopback {
		loopOut.Rule(toLoopback, kernel.Notrack)
	}
	loopIn.Rule(fromLoopback, kernel.Notrack) // What was tracked on output stays so.
	snat.Rule(toLoopback, kernel.Accept)
	loopOut.Rule(kernel.MarkIs(kernel.RepairMark), kernel.Accept)
	loopIn.Rule(kernel.MarkIs(kernel.RepairMark), kernel.Accept)
	// After the next move, the client of a forwarded flow may be the holder of an adopted address.
	deliver.Rule(kernel.InForwardZone, kernel.Accept)

	for _, old := range adopted {
		now, ok := kernel.SameFamily(present, old)
		if !ok {
			continue
		}
		f := kernel.FamilyOf(old)
		tryOld, putBack := Rewrite(f.Daddr, old), Rewrite(f.Daddr, now)

		// What is left of an earlier connection from the same port hides the listener, and stands for it.
		dnat.Rule(kernel.DestinationIs(now), tryOld, takesAnyAddress, putBack)
		dnat.Rule(kernel.DestinationIs(old), hasSocket, putBack, kernel.Translate(expr.NATTypeDestNAT, old))
		dnat.Rule(kernel.DestinationIs(old), putBack)
		deliver.Rule(kernel.DestinationIs(old), kernel.AddMark(kernel.AdoptedMark))
		snat.Rule(kernel.SourceIs(old), kernel.Translate(expr.NATTypeSourceNAT, now))

		// A client on a loopback address knows the old address if it connected before the move.
		loopOut.Rule(toLoopback, kernel.SourceIs(old), f.ToLoopbackAddress(), kernel.Accept)
		// A socket's own mark can keep it from being routed away. Then both its ends know the old address.
		loopOut.Rule(toLoopback, kernel.SourceIs(old), kernel.DestinationIs(old), kernel.Accept)
		loopOut.Rule(toLoopback, kernel.SourceIs(old), kernel.Notrack, Rewrite(f.Saddr, now))
		loopIn.Rule(fromLoopback, kernel.SourceIs(old), f.ToLoopbackAddress(), hasSocket, kernel.Accept)
		loopIn.Rule(fromLoopback, kernel.SourceIs(old), f.ToLoopbackAddress(), Rewrite(f.Saddr, now))
		// For a tracked reply, the kernel looks the socket up by conntrack's address, whatever the header has.
		loopIn.Rule(fromLoopback, kernel.DestinationIs(now), kernel.Travels(1), kernel.Accept)
		loopIn.Rule(fromLoopback, kernel.DestinationIs(now), tryOld, takesAnyAddress, putBack)
		loopIn.Rule(fromLoopback, kernel.DestinationIs(old), hasSocket, kernel.Accept)
		loopIn.Rule(fromLoopback, kernel.DestinationIs(old), putBack)
	}
}

// Rewrite puts addr in the IP header at offset and corrects the checksums.
func Rewrite(offset uint32, addr netip.Addr) kernel.Clause {
	write := &expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: 1, Base: expr.PayloadBaseNetworkHeader,
		Offset: offset, Len: kernel.FamilyOf(addr).Size, CsumFlags: unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR,
		// The library sends the flags only with a header checksum. IPv6 has none, so it goes where the address is then written.
		CsumType: expr.CsumTypeInet, CsumOffset: offset,
	}
	if addr.Is4() {
		write.CsumOffset = 10
	}
	return kernel.Clause{&expr.Immediate{Register: 1, Data: addr.AsSlice()}, write}
}
