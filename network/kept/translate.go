// Package kept is a node's part in keeping the earlier addresses of moved pods: it translates them to the present
// ones, withholds those of its own range from other pods, and answers for them on the pods' link.
package kept

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"drover.dev/drover/network/kernel"
)

var table = kernel.InetTable("drover-kept-v1")

// Routes holds the present address of each kept one. That is zero while its pod runs nowhere.
type Routes map[netip.Addr]netip.Addr

// Translator translates what the node and its pods send. Its zero value takes over whatever rules it finds.
type Translator struct {
	// applied is nil unless the kernel is known to have just those.
	applied Routes
	ranges  []netip.Prefix
	vacant  []netip.Addr
	stale   staleFlows
}

func presentMap(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: table, Name: "present-" + f.Name, IsMap: true, KeyType: f.AddrType, DataType: f.AddrType}
}

func pausedSet(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: table, Name: "paused-" + f.Name, KeyType: f.AddrType}
}

func hairpinSet(f kernel.Family) *nftables.Set {
	return &nftables.Set{Table: table, Name: "hairpin-" + f.Name, KeyType: nftables.MustConcatSetType(f.AddrType, f.AddrType)}
}

// Apply makes one transaction of what has changed. local are the present addresses that are on this node, and ranges
// are the node's for pods, if it knows them.
func (t *Translator) Apply(routes Routes, local []netip.Addr, ranges []netip.Prefix) error {
	before, inKernel := t.applied, t.applied
	t.applied = nil
	err := kernel.WithNftables(func(conn *nftables.Conn) error {
		switch present, err := kernel.HasTable(conn, table); {
		case err != nil || !present && len(routes) == 0:
			return err
		case len(routes) == 0:
			conn.DelTable(table)
			return conn.Flush()
		case !present || len(before) == 0 || !slices.Equal(t.ranges, ranges):
			inKernel, t.ranges, t.vacant = nil, ranges, nil
			if err := install(conn, ranges); err != nil {
				return err
			}
		case maps.Equal(before, routes):
			return nil
		}
		return errors.Join(edit(conn.SetDeleteElements, inKernel.without(routes)), edit(conn.SetAddElements, routes.without(inKernel)),
			noteResumed(conn, before, routes), setHairpins(conn, local), conn.Flush())
	})
	if err == nil {
		t.stale.note(before, routes, time.Now())
		err = t.stale.forget(inKernel, routes, time.Now())
	}
	if err != nil {
		return fmt.Errorf("translate kept addresses: %w", err)
	}
	t.applied = routes
	return nil
}

func (r Routes) without(other Routes) Routes {
	rest := Routes{}
	for kept, present := range r {
		if same, has := other[kept]; !has || same != present {
			rest[kept] = present
		}
	}
	return rest
}

func install(conn *nftables.Conn, ranges []netip.Prefix) (err error) {
	kernel.DeleteTable(conn, table)
	conn.AddTable(table)
	for _, f := range kernel.Families {
		err = errors.Join(err, conn.AddSet(presentMap(f), nil), conn.AddSet(pausedSet(f), nil), conn.AddSet(resumedSet(f), nil),
			conn.AddSet(hairpinSet(f), nil), conn.AddSet(vacantSet(f), nil))
	}
	for name, hook := range map[string]*nftables.ChainHook{"prerouting": nftables.ChainHookPrerouting, "output": nftables.ChainHookOutput} {
		// A SYN that meets silence is sent again, and one that meets an ICMP error is not.
		pause := kernel.AddChain(conn, table, "pause-"+name, nftables.ChainTypeFilter, hook, *nftables.ChainPriorityRaw)
		// NAT comes before every filter, so policy sees the present address.
		translate := kernel.AddChain(conn, table, "translate-"+name, nftables.ChainTypeNAT, hook, -105)
		holdServiceSYNs(conn, name, hook)
		// The replacement may have the very address that is paused.
		pause.Rule(kernel.AnswersPathTest, kernel.Accept)
		if hook == nftables.ChainHookPrerouting {
			leaveToTheOldSandbox(translate, ranges)
		}
		for _, f := range kernel.Families {
			pause.Rule(f.Load(f.Daddr), kernel.Clause{&expr.Lookup{SourceRegister: 1, SetName: pausedSet(f).Name}}, kernel.Drop)
			toPresent := append(f.Load(f.Daddr),
				&expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: presentMap(f).Name},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.Proto), RegAddrMin: 1})
			// A connection from before the move is not this table's to take up.
			translate.Rule(kernel.OpensTCP, toPresent)
			translate.Rule(kernel.IsNotTCP, toPresent)
		}
	}
	hairpin := kernel.AddChain(conn, table, "hairpin", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 99)
	for _, f := range kernel.Families {
		both, _ := f.LoadAddresses()
		hairpin.Rule(both, kernel.Clause{&expr.Lookup{SourceRegister: 1, SetName: hairpinSet(f).Name}}, kernel.Masquerade)
	}
	bringAnswersBack(hairpin, ranges)
	// See Answer.
	kernel.AddChain(conn, table, "nowhere", nftables.ChainTypeFilter, nftables.ChainHookForward, 0).
		Rule(kernel.MetaIs(expr.MetaKeyOIF, kernel.Native32(kernel.LoopbackIndex)), kernel.Drop)
	return err
}

func edit(change func(*nftables.Set, []nftables.SetElement) error, routes Routes) (err error) {
	for _, f := range kernel.Families {
		var translated, paused []nftables.SetElement
		for kept, present := range routes {
			switch element := (nftables.SetElement{Key: kept.AsSlice(), Val: present.AsSlice()}); {
			case kernel.FamilyOf(kept) != f:
			case present.IsValid():
				translated = append(translated, element)
			default:
				paused = append(paused, element)
			}
		}
		err = errors.Join(err, kernel.InChunks(change, presentMap(f), translated), kernel.InChunks(change, pausedSet(f), paused))
	}
	return err
}

// setHairpins lets a pod reach itself by an address that it does not wear.
func setHairpins(conn *nftables.Conn, local []netip.Addr) (err error) {
	for _, f := range kernel.Families {
		conn.FlushSet(hairpinSet(f))
	}
	for _, addr := range local {
		err = errors.Join(err, conn.SetAddElements(hairpinSet(kernel.FamilyOf(addr)), []nftables.SetElement{{Key: slices.Concat(addr.AsSlice(), addr.AsSlice())}}))
	}
	return err
}
