package setup

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

var aliasTable = kernel.InetTable("drover-alias-v1")

// showPresentAddresses is for a firewall that names the pod's address. Sockets from before a move still have an old
// one, so their packets get the present address for as long as they pass the pod's input and output chains.
// Conntrack remembers which they had.
func showPresentAddresses(present, adopted []netip.Addr) error {
	return kernel.WithNftables(func(conn *nftables.Conn) error {
		conn.FlushTable(conn.AddTable(aliasTable))
		filter := func(name string, hook *nftables.ChainHook, priority nftables.ChainPriority) kernel.Chain {
			return kernel.AddChain(conn, aliasTable, name, nftables.ChainTypeFilter, hook, priority)
		}
		// Each pair lies between conntrack and source NAT.
		showIn, restoreIn := filter("show-in", nftables.ChainHookInput, -190), filter("restore-in", nftables.ChainHookInput, 99)
		showOut, restoreOut := filter("show-out", nftables.ChainHookOutput, -190), filter("restore-out", nftables.ChainHookPostrouting, 99)
		for _, old := range adopted {
			now, ok := kernel.SameFamily(present, old)
			if !ok {
				continue
			}
			f := kernel.FamilyOf(old)
			for direction := range byte(2) {
				going := kernel.Travels(direction)
				showIn.Rule(kernel.DestinationIs(old), going, trackedSourceIs(1-direction, old), address.Rewrite(f.Daddr, now))
				restoreIn.Rule(kernel.DestinationIs(now), going, trackedSourceIs(1-direction, old), address.Rewrite(f.Daddr, old))
				showOut.Rule(kernel.SourceIs(old), going, trackedSourceIs(direction, old), address.Rewrite(f.Saddr, now))
				restoreOut.Rule(kernel.SourceIs(now), going, trackedSourceIs(direction, old), address.Rewrite(f.Saddr, old))
			}
		}
		return conn.Flush()
	})
}

func trackedSourceIs(direction byte, addr netip.Addr) kernel.Clause {
	// The library writes four bytes, of which the kernel reads the first.
	return kernel.Clause{&expr.Ct{Key: expr.CtKeySRC, Register: 1, Direction: uint32(direction) * 0x01010101}, kernel.Equals(addr.AsSlice())}
}

// boundTargets names the listeners that the pod's own NAT rules lead to, and that are bound to its address.
// After a move the rules would lead to the new address, and the listener would keep the old one.
func (s *Setup) boundTargets(pod network.Pod) (found []string, err error) {
	var targets [][]byte
	for _, t := range s.Tables {
		for _, rule := range t.Rules {
			var values [][]byte
			for name, data := range expressions(rule) {
				switch {
				case name == "immediate":
					values = append(values, kernel.Find(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE))
				case name == "redir", name == "nat" && field(data, unix.NFTA_NAT_TYPE) == unix.NFT_NAT_DNAT:
					targets = append(targets, values...)
				case name == "target":
					targets = append(targets, extensionOf(data).targetPort())
				}
			}
		}
	}
	for _, t := range s.Legacy {
		for _, extensions := range t.entries() {
			targets = append(targets, kernel.Collect(extensions, extension.targetPort)...)
		}
	}
	listeners, err := kernel.ListSockets(unix.IPPROTO_TCP, 1<<unix.BPF_TCP_LISTEN, 0)
	for _, l := range listeners {
		isPort := func(target []byte) bool { return bytes.Equal(target, kernel.Big16(l.Local().Port())) }
		if slices.Contains(pod.Addrs, l.Local().Addr()) && slices.ContainsFunc(targets, isPort) {
			found = append(found, fmt.Sprintf("a NAT rule that leads to %s, whose listener should take any address", l.Local()))
		}
	}
	return found, err
}

// targetPort returns the first port that a DNAT or REDIRECT target leads to.
func (e extension) targetPort() []byte {
	const inIPv4Range, inRange = 16, 36 // struct nf_nat_ipv4_multi_range_compat, struct nf_nat_range
	switch {
	case e.name != "DNAT" && e.name != "REDIRECT":
	case len(e.info) >= inRange+2:
		return e.info[inRange:][:2]
	case len(e.info) >= inIPv4Range+2:
		return e.info[inIPv4Range:][:2]
	}
	return nil
}
