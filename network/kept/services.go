package kept

import (
	"errors"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"drover.dev/drover/network/kernel"
)

// While a pod runs nowhere, its Service may have its kept address for an endpoint. A flow is translated only once, so a
// SYN that the Service sends there is dropped before conntrack has noted it. The next one is balanced anew.

// proxyPatience is how long after the resume a node's proxy is given to learn of the new pod.
const proxyPatience = 10 * time.Second

func resumedSet(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: table, Name: "resumed-" + f.Name, KeyType: f.AddrType, HasTimeout: true, Timeout: proxyPatience}
}

func holdServiceSYNs(conn *nftables.Conn, name string, hook *nftables.ChainHook) {
	const afterProxies, statusDstNAT = -90, 1 << 5
	translated := kernel.Clause{
		&expr.Ct{Key: expr.CtKeySTATUS, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: kernel.Native32(statusDstNAT), Xor: kernel.Native32(0)},
		kernel.Equals(kernel.Native32(statusDstNAT)),
	}
	hold := kernel.AddChain(conn, table, "hold-"+name, nftables.ChainTypeFilter, hook, afterProxies)
	for _, f := range kernel.Families {
		for _, set := range []*nftables.Set{pausedSet(f), resumedSet(f)} {
			hold.Rule(kernel.OpensTCP, translated, f.Load(f.Daddr), kernel.Clause{&expr.Lookup{SourceRegister: 1, SetName: set.Name}}, kernel.Drop)
		}
	}
}

// resumed reports whether an address was paused, and now leads to a pod.
func resumed(addr netip.Addr, before, routes Routes) bool {
	was, had := before[addr]
	return had && !was.IsValid() && routes[addr].IsValid()
}

func noteResumed(conn *nftables.Conn, before, routes Routes) (err error) {
	for addr := range routes.without(before) {
		if resumed(addr, before, routes) {
			err = errors.Join(err, conn.SetAddElements(resumedSet(kernel.FamilyOf(addr)), []nftables.SetElement{{Key: addr.AsSlice()}}))
		}
	}
	return err
}
