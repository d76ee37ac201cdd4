package lock

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

const hookInetIngress = 5 // NF_INET_INGRESS

// The rules never change. The lock's state is the content of its sets, which is quick to change.
var lockTable = kernel.InetTable("drover-lock-v1")

// stage is a set that holds both address families or nothing. Each stage adds to the one before.
type stage string

const (
	stageDraining         stage = "draining"
	stageDrainingLoopback stage = "draining-loopback"
	stageEngaged          stage = "engaged"
	stageForwarding       stage = "forwarding"
	stageIntercepting     stage = "intercepting"
	stageClosing          stage = "closing"
)

func (s stage) set() *nftables.Set {
	set := &nftables.Set{Table: lockTable, Name: string(s), KeyType: nftables.TypeNFProto}
	if s == stageIntercepting {
		set.HasTimeout, set.Timeout = true, InterceptLease
	}
	return set
}

func (s stage) reached() kernel.Clause {
	return kernel.Clause{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, &expr.Lookup{SourceRegister: 1, SetName: string(s)}}
}

// begin queues the change to this stage.
func (s stage) begin(conn *nftables.Conn) error {
	return conn.SetAddElements(s.set(), []nftables.SetElement{{Key: []byte{kernel.IPv4.Proto}}, {Key: []byte{kernel.IPv6.Proto}}})
}

// forwardMap maps the pod's addresses to those of its replacement.
func forwardMap(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: lockTable, Name: "forward-" + f.Name, IsMap: true, KeyType: f.AddrType, DataType: f.AddrType}
}

func lockSets() []*nftables.Set {
	sets := []*nftables.Set{stageDraining.set(), stageDrainingLoopback.set(), stageEngaged.set(), stageForwarding.set(), stageIntercepting.set(), stageClosing.set()}
	for _, f := range kernel.Families {
		sets = append(sets, forwardMap(f), stifledSet(f), carriedIn.Set(f), carriedOut.Set(f), closingIn.Set(f), closingOut.Set(f), replayed.Set(f))
	}
	return sets
}

// installLock writes the rules in one transaction and keeps the content of existing sets.
func installLock(conn *nftables.Conn, links []string, outfit address.Outfit) error {
	conn.FlushTable(conn.AddTable(lockTable))
	for _, set := range lockSets() {
		if err := conn.AddSet(set, nil); err != nil {
			return err
		}
	}
	addHoldRules(conn, links)
	addSocketRules(conn)
	addForwardRules(conn, outfit)
	return conn.Flush()
}

// addHoldRules decides once for each packet whether it is held. The packet sockets see a packet
// between these two hooks and take it by the same mark, so none is both delivered and held.
func addHoldRules(conn *nftables.Conn, links []string) {
	for _, link := range links {
		ingress := kernel.Chain{Conn: conn, Chain: conn.AddChain(&nftables.Chain{
			Table: lockTable, Name: "hold-" + link, Type: nftables.ChainTypeFilter, Device: link,
			Hooknum: nftables.ChainHookRef(hookInetIngress), Priority: nftables.ChainPriorityFilter,
		})}
		addSpareIngressRules(ingress)
		ingress.Rule(stageForwarding.reached(), kernel.Accept)
		ingress.Rule(stageDraining.reached(), kernel.OpensTCP, kernel.SetMark(kernel.HeldMark))
		ingress.Rule(stageEngaged.reached(), kernel.IsTCP, kernel.SetMark(kernel.HeldMark))
		ingress.Rule(stageEngaged.reached(), kernel.IsUDP, kernel.SetMark(kernel.HeldMark))
	}
	kernel.AddChain(conn, lockTable, "held", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -450).Rule(kernel.MarkIs(kernel.HeldMark), kernel.Drop)
}

func addSocketRules(conn *nftables.Conn) {
	// Neighbour discovery and multicast listener reports keep the pod's link usable, as ARP does.
	linkUpkeep := slices.Concat(kernel.MetaIs(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_ICMPV6}), kernel.Clause{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 0, Len: 1},
	})
	exempt := func(c kernel.Chain) {
		c.Rule(isExempt, kernel.Accept)
		// Type 137, the redirect, is left out: forwarding would send one for each packet.
		for _, types := range [][2]byte{{130, 136}, {143, 143}} {
			c.Rule(linkUpkeep, kernel.Clause{&expr.Range{Register: 1, Op: expr.CmpOpEq, FromData: types[:1], ToData: types[1:]}}, kernel.Accept)
		}
	}

	input := kernel.AddChain(conn, lockTable, "input", nftables.ChainTypeFilter, nftables.ChainHookInput, -200)
	exempt(input)
	// The client sends its SYN again, a second later.
	input.Rule(stageDrainingLoopback.reached(), kernel.MetaIs(expr.MetaKeyIIF, kernel.Native32(kernel.LoopbackIndex)), kernel.OpensTCP, kernel.Drop)
	// No connection is left by then: the kernel answers with a reset, and ResetForwarded sees the segment.
	input.Rule(stageClosing.reached(), kernel.TCPFlags(kernel.FlagACK, kernel.FlagACK), kernel.Accept)
	input.Rule(stageForwarding.reached(), kernel.IsTCP, kernel.Clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	input.Rule(stageEngaged.reached(), kernel.Drop)

	output := kernel.AddChain(conn, lockTable, "output", nftables.ChainTypeFilter, nftables.ChainHookOutput, -450)
	// A repair packet has the tuple that the socket knows, which conntrack would take for a new flow's.
	output.Rule(kernel.MarkIs(kernel.RepairMark), kernel.MetaIs(expr.MetaKeyOIF, kernel.Native32(kernel.LoopbackIndex)), kernel.Notrack)
	exempt(output)
	addSpareOutputRules(output)
	addStifleRules(output)
	output.Rule(stageForwarding.reached(), kernel.TCPFlags(kernel.FlagRST, kernel.FlagRST), kernel.Accept)
	output.Rule(stageEngaged.reached(), kernel.Drop)
}

func addForwardRules(conn *nftables.Conn, outfit address.Outfit) {
	track := kernel.AddChain(conn, lockTable, "track", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -310)
	track.Rule(isExempt, kernel.Accept)
	track.Rule(stageClosing.reached(), kernel.IsTCP, kernel.Notrack, kernel.Accept)
	track.Rule(stageForwarding.reached(), kernel.Clause{
		&expr.Immediate{Register: 1, Data: kernel.NativeZone},
		&expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true},
	})

	dnat := kernel.AddChain(conn, lockTable, "dnat", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, -110)
	for _, f := range kernel.Families {
		toReplacement := append(f.Load(f.Daddr),
			&expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: forwardMap(f).Name},
			&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.Proto), RegAddrMin: 1})
		dnat.Rule(kernel.OpensTCP, toReplacement)
		dnat.Rule(kernel.IsUDP, toReplacement)
	}

	// Replies must come back through this namespace, and CNIs drop foreign source addresses.
	snat := kernel.AddChain(conn, lockTable, "snat", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 90)
	for _, worn := range outfit {
		snat.Rule(kernel.InForwardZone, kernel.Translate(expr.NATTypeSourceNAT, worn))
	}
	snat.Rule(kernel.InForwardZone, kernel.Masquerade)

	// The namespace routes for the forward alone: it relays nothing that a neighbour addresses elsewhere.
	const statusDNAT = 1 << 5 // IPS_DST_NAT
	relay := kernel.AddChain(conn, lockTable, "relay", nftables.ChainTypeFilter, nftables.ChainHookForward, 0)
	relay.Rule(stageEngaged.reached(), kernel.Clause{
		&expr.Ct{Key: expr.CtKeySTATUS, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: kernel.Native32(statusDNAT), Xor: kernel.Native32(0)},
		kernel.Equals(kernel.Native32(statusDNAT)),
	}, kernel.Accept)
	relay.Rule(stageEngaged.reached(), kernel.Drop)
}
