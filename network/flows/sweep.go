package flows

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

const (
	// endLifetime is how long the end of a socket lasts if nothing sweeps. The kernel allows 24 days.
	endLifetime = 20 * 24 * time.Hour
	// loopMark is on the conntrack entry of a Loop.
	loopMark = 0xD207E2
)

// renewing has the tuples of ends that are being replaced.
var renewing = kernel.TupleSet{Table: kernel.CarryTable, Name: "renewing", Forgets: true}

// whileSocketLasts exempts an entry from conntrack's timeouts. Were it to expire before its
// socket, the socket would send to an address that another pod may have by now.
func whileSocketLasts(e kernel.Entry) kernel.Entry {
	e.Status |= kernel.StatusFixedTimeout
	e.Timeout = endLifetime
	return e
}

// enableEnds makes the calling thread's namespace heed its conntrack entries.
func enableEnds(conn *nftables.Conn) error {
	if present, err := kernel.HasTable(conn, kernel.CarryTable); present || err != nil {
		return err
	}
	conn.FlushTable(conn.AddTable(kernel.CarryTable))
	// Any NAT chain turns translation on, and any rule about conntrack turns tracking on.
	kernel.AddChain(conn, kernel.CarryTable, "translate", nftables.ChainTypeNAT, nftables.ChainHookOutput, -100)
	// An adopted address is delivered to only with the mark.
	kernel.AddChain(conn, kernel.CarryTable, "loops", nftables.ChainTypeRoute, nftables.ChainHookOutput, kernel.AfterOwnChains).
		Rule(kernel.Clause{&expr.Ct{Key: expr.CtKeyMARK, Register: 1}, kernel.Equals(kernel.Native32(loopMark))}, kernel.SetMark(kernel.AdoptedMark))
	return conn.Flush()
}

func putEnds(p network.Pod, entries []kernel.Entry) error {
	if len(entries) == 0 {
		return nil
	}
	return p.Enter(func() error {
		if err := kernel.WithNftables(enableEnds); err != nil {
			return err
		}
		return kernel.PutEntries(entries)
	})
}

// Swept is what a sweep has left in a pod.
type Swept struct {
	Ends        int
	Connections []Carried
}

// Carried is a flow that has an end in a pod, and leaves the pod.
type Carried struct {
	Socket network.Tuple
	// Via is the address that its packets go to.
	Via netip.Addr
}

// Sever ends flows that lead nowhere any more. A TCP connection is aborted, and a UDP flow starts afresh.
func Sever(pod network.Pod, flows []Carried) error {
	sockets := map[network.Protocol][]network.Tuple{}
	for _, c := range flows {
		sockets[c.Socket.Protocol] = append(sockets[c.Socket.Protocol], c.Socket)
	}
	if len(sockets) == 0 {
		return nil
	}
	return pod.Enter(func() error {
		return errors.Join(kernel.Abort(sockets[network.TCP]), kernel.RemoveEntries(sockets[network.UDP]))
	})
}

// Sweep removes the ends in a pod whose sockets have closed, and with the last of them the rules.
// It goes by the kernel's state alone.
func Sweep(pod network.Pod) (_ Swept, err error) {
	s := &sweep{pod: pod}
	err = pod.Enter(func() error { return kernel.WithNftables(s.run) })
	if err == nil && len(s.byCanary) > 0 {
		var dead []network.Tuple
		if dead, err = outlived(s.byCanary); len(dead) > 0 {
			err = errors.Join(err, pod.Enter(func() error { return kernel.RemoveEntries(dead) }))
		}
	}
	if network.IgnoreGone(err) != nil {
		return Swept{}, fmt.Errorf("sweep carried connections: %w", err)
	}
	return s.left, nil
}

// sweep runs in its pod's namespace.
type sweep struct {
	pod  network.Pod
	left Swept
	// byCanary holds the UDP ends that lead elsewhere than their sockets think.
	byCanary map[kernel.Entry][]network.Tuple
}

func (s *sweep) run(conn *nftables.Conn) error {
	if present, err := kernel.HasTable(conn, kernel.CarryTable); !present || err != nil {
		return err
	}
	if err := s.ends(conn); s.left.Ends > 0 || err != nil {
		return err
	}
	tablesMu.Lock()
	defer tablesMu.Unlock()
	if err := s.ends(conn); s.left.Ends > 0 || err != nil {
		return err
	}
	kernel.DeleteTable(conn, kernel.CarryTable)
	return conn.Flush()
}

func (s *sweep) ends(conn *nftables.Conn) error {
	outfit, wornErr := address.Worn(s.pod.Addrs)
	entries, err := kernel.ListEntries()
	if err := errors.Join(err, wornErr); err != nil {
		return err
	}
	s.left, s.byCanary = Swept{}, map[kernel.Entry][]network.Tuple{}
	entries = slices.DeleteFunc(entries, func(e kernel.Entry) bool { return e.Status&(kernel.StatusFixedTimeout|kernel.StatusTranslated) == 0 })
	var tuples []network.Tuple
	for _, e := range entries {
		tuples = append(tuples, e.Original, e.Reply)
	}
	found, err := kernel.FindSockets(tuples)
	if err != nil {
		return err
	}
	var ended []network.Tuple
	var aging []kernel.Entry
	for i, e := range entries {
		fixed := e.Status&kernel.StatusFixedTimeout != 0
		switch socket := max(found[2*i], found[2*i+1]); {
		case fixed && socket != kernel.ConnectedSocket:
			ended = append(ended, e.Original)
		case fixed && e.Timeout < endLifetime/2:
			aging = append(aging, e)
			s.left.Ends++
		case socket != kernel.NoSocket:
			s.left.Ends++ // Also a flow that was moved to another port because of an end.
		}
		for side := range 2 {
			sends, answer := tuples[2*i+side], tuples[2*i+1-side]
			if fixed && e.Mark != loopMark && sends.Protocol == network.TCP && found[2*i+side] == kernel.ConnectedSocket {
				s.left.Connections = append(s.left.Connections, Carried{sends, answer.Src.Addr()})
			}
			if sends.Protocol == network.UDP && found[2*i+side] != kernel.NoSocket && sends.Dst != answer.Src && e.Mark != loopMark &&
				slices.Contains(s.pod.Addrs, outfit.Outer(answer.Dst.Addr())) && sends.Src.Port() == answer.Dst.Port() {
				s.left.Connections = append(s.left.Connections, Carried{sends, answer.Src.Addr()})
				canary := canaryOf(s.pod, sends, answer)
				s.byCanary[canary] = append(s.byCanary[canary], sends)
			}
		}
	}
	return errors.Join(kernel.RemoveEntries(ended), renew(conn, aging))
}

// renew replaces entries, since a fixed timeout cannot be extended. A packet that came in between
// would pass untranslated, so the flows' packets are dropped for that moment.
func renew(conn *nftables.Conn, aging []kernel.Entry) error {
	if len(aging) == 0 {
		return nil
	}
	for _, f := range kernel.Families {
		if err := conn.AddSet(renewing.Set(f), nil); err != nil {
			return err
		}
	}
	for name, hook := range map[string]*nftables.ChainHook{"renew-in": nftables.ChainHookPrerouting, "renew-out": nftables.ChainHookOutput} {
		guard := kernel.AddChain(conn, kernel.CarryTable, name, nftables.ChainTypeFilter, hook, -450)
		conn.FlushChain(guard.Chain)
		for _, f := range kernel.Families {
			guard.Rule(renewing.Has(f), kernel.Drop)
		}
	}
	var tuples []network.Tuple
	for i, e := range aging {
		tuples = append(tuples, e.Original, e.Reply)
		aging[i] = whileSocketLasts(kernel.Joining(e.Original, e.Reply, 0))
		aging[i].Mark = e.Mark
	}
	if err := renewing.Edit(conn, conn.SetAddElements, tuples); err != nil {
		return err
	}
	err := kernel.PutEntries(aging)
	for _, f := range kernel.Families {
		conn.FlushSet(renewing.Set(f))
	}
	return errors.Join(err, conn.Flush())
}
