package flows

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// A carried flow has two ends, and each is one conntrack entry: a tuple that faces the socket and
// never changes, and one that faces the wire and has only present addresses. An end is in a pod's
// namespace if the socket is. It is in the node's if the socket is there, or if the node
// translates the flow for a peer outside the cluster.

// Route is a flow, and the tuple with which the replacement is to send it.
type Route struct {
	Flow
	Next network.Tuple
}

// End is where a flow's other end was found.
type End struct {
	// Next is zero if the flow has no end here that could follow the pod.
	Next network.Tuple
	// Pod is the UID of the pod that has the end, or empty for the node.
	Pod string
	// Relayed means that the peer is elsewhere, and this node translates for it.
	Relayed bool
}

// Node is the home of other ends: this node, with its pods that have a network namespace of their own.
type Node []network.Pod

// end is what resolve finds out.
type end struct {
	pod *network.Pod
	// emits is what the peer's side hands to the node, and inner what its socket sends.
	emits, inner network.Tuple
	// outfit is the pod's. bare means that the socket is bound to the present address nonetheless.
	outfit address.Outfit
	bare   bool
	// guessed means that the socket was found by its port alone.
	guessed bool
	// tracked is the entry that the end has so far.
	tracked *kernel.Entry
	socket  kernel.Presence
	// renamed means that the peer sends to another address than the pod's, such as a Service's.
	found, relayed, renamed bool
}

// has takes a port for enough only if that is a client's.
func (e end) has(f Flow) bool { return e.found && (f.Inbound || !e.guessed) }

// tablesMu keeps Sweep from removing the rules that a new entry needs.
var tablesMu sync.RWMutex

// resolve finds the ends that packets with the given tuples reach.
func (n Node) resolve(arriving []network.Tuple) ([]end, error) {
	entries, err := kernel.GetEntries(arriving)
	if err != nil {
		return nil, err
	}
	pods := map[netip.Addr]*network.Pod{}
	for i, pod := range n {
		for _, addr := range pod.Addrs {
			pods[addr] = &n[i]
		}
	}
	ends := make([]end, len(arriving))
	for i, t := range arriving {
		e := end{emits: entries[i].Opposite(t), tracked: entries[i]}
		if emits, remembered := dialled.Get(t); remembered && entries[i] == nil {
			e.emits = emits.(network.Tuple)
		}
		e.inner = e.emits
		if e.emits.Src.Addr() == t.Dst.Addr() {
			e.pod = pods[t.Dst.Addr()]
		}
		ends[i] = e
	}
	for pod, group := range byPod(ends) {
		if pod == nil {
			err = inspectNode(group)
		} else {
			err = network.IgnoreGone(pod.Enter(func() error { return inspectPod(*pod, group) }))
		}
		if err != nil {
			return nil, err
		}
	}
	if err := dropWrongGuesses(ends); err != nil {
		return nil, err
	}
	for i, t := range arriving {
		e := &ends[i]
		e.renamed = e.emits.Dst.Addr() != t.Src.Addr()
		e.relayed = e.pod == nil && e.socket == kernel.NoSocket && e.renamed
		if e.found = e.relayed || e.socket != kernel.NoSocket; e.renamed && t.Protocol == network.UDP {
			dialled.Set(t, e.emits, dialledMemory)
		}
	}
	return ends, nil
}

func byPod(ends []end) map[*network.Pod][]*end {
	groups := map[*network.Pod][]*end{}
	for i, e := range ends {
		groups[e.pod] = append(groups[e.pod], &ends[i])
	}
	return groups
}

// inspectPod looks for the sockets of ends in the calling thread's namespace, behind its translations.
func inspectPod(pod network.Pod, ends []*end) error {
	outfit, err := address.Worn(pod.Addrs)
	for _, e := range ends {
		e.outfit = outfit
	}
	if err := errors.Join(err, findBehind(outfit, ends)); err != nil {
		return err
	}
	unfound := func() []*end {
		return slices.DeleteFunc(slices.Clone(ends), func(e *end) bool { return e.socket != kernel.NoSocket })
	}
	if len(outfit) > 0 {
		rest := unfound()
		for _, e := range rest {
			e.bare = true
		}
		if err := findBehind(nil, rest); err != nil {
			return err
		}
	}
	return findByPort(outfit, unfound())
}

// findByPort finds the TCP clients of a Service that is translated in eBPF, outside their namespace and unknown to
// conntrack. Such a socket has the port that the server sees, and must be the only one that has.
func findByPort(outfit address.Outfit, ends []*end) error {
	if ends = slices.DeleteFunc(ends, func(e *end) bool { return e.emits.Protocol != network.TCP }); len(ends) == 0 {
		return nil
	}
	sockets, err := kernel.ListSockets(unix.IPPROTO_TCP, kernel.AllStates, 0)
	byPort := map[uint16][]kernel.Socket{}
	for _, s := range sockets {
		byPort[s.Local().Port()] = append(byPort[s.Local().Port()], s)
	}
	for _, e := range ends {
		if own := byPort[e.emits.Src.Port()]; len(own) == 1 && own[0].State == unix.BPF_TCP_ESTABLISHED && outfit.Outer(own[0].Local().Addr()) == e.emits.Src.Addr() {
			e.inner, e.socket, e.bare = network.Tuple{Protocol: network.TCP, Src: own[0].Local(), Dst: own[0].Remote()}, kernel.ConnectedSocket, false
			e.guessed = true
		}
	}
	return err
}

// dropWrongGuesses finds the sockets that the node tracks, which eBPF has then not translated. Such a one has merely taken the port
// of a client that is gone.
func dropWrongGuesses(ends []end) error {
	var guesses []*end
	for i := range ends {
		if ends[i].guessed {
			guesses = append(guesses, &ends[i])
		}
	}
	tracked, err := kernel.GetEntries(kernel.Collect(guesses, func(e *end) network.Tuple {
		return network.Tuple{Protocol: network.TCP, Src: e.emits.Src, Dst: e.inner.Dst}
	}))
	for i, entry := range tracked {
		if e := guesses[i]; entry != nil {
			e.inner, e.socket, e.guessed = e.emits, kernel.NoSocket, false
		}
	}
	return err
}

func findBehind(outfit address.Outfit, ends []*end) error {
	arriving := kernel.Collect(ends, func(e *end) network.Tuple { return outfit.Arriving(e.emits.Reverse()) })
	entries, err := kernel.GetEntries(arriving)
	if err != nil {
		return err
	}
	for i, e := range ends {
		e.inner, e.tracked = entries[i].Opposite(arriving[i]), entries[i]
	}
	found, err := kernel.FindSockets(kernel.Collect(ends, func(e *end) network.Tuple { return e.inner }))
	for i, socket := range found {
		ends[i].socket = socket
	}
	return err
}

func inspectNode(ends []*end) error {
	found, err := kernel.FindSockets(kernel.Collect(ends, func(e *end) network.Tuple { return e.inner }))
	var own []netip.Addr
	if slices.Contains(found, kernel.UnconnectedSocket) {
		own, err = NodeAddresses()
	}
	for i, socket := range found {
		// A socket that is bound to any address is found by any address.
		if socket == kernel.ConnectedSocket || slices.Contains(own, ends[i].inner.Src.Addr()) {
			ends[i].socket = socket
		}
	}
	return err
}

// NodeAddresses returns the addresses of the caller's namespace.
func NodeAddresses() ([]netip.Addr, error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	addrs := kernel.Collect(assigned, func(a netlink.Addr) netip.Addr { return kernel.ToAddr(a.IP) })
	return slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !a.IsGlobalUnicast() }), err
}

// Locate finds the other ends of flows whose pod is about to have the addresses in to. It changes nothing.
func (n Node) Locate(flows []Flow, to []netip.Addr) ([]End, error) {
	ends, err := n.resolve(kernel.Collect(flows, func(f Flow) network.Tuple { return f.Far }))
	if err != nil {
		return nil, fmt.Errorf("locate connections: %w", err)
	}
	located := make([]End, len(flows))
	facing := map[netip.Addr]netip.Addr{}
	for i, e := range ends {
		far := flows[i].Far
		addr, ok := kernel.SameFamily(to, far.Src.Addr())
		if !ok || !e.has(flows[i]) {
			continue
		}
		located[i] = End{Next: network.Tuple{Protocol: far.Protocol, Src: netip.AddrPortFrom(addr, far.Src.Port()), Dst: far.Dst}, Relayed: e.relayed}
		if e.pod != nil {
			located[i].Pod = e.pod.UID
		} else if flows[i].Hidden {
			// The address that the pod knows is the outside peer's, or one that only this node's pods reach.
			if !facing[addr].IsValid() {
				routes, err := netlink.RouteGet(addr.AsSlice())
				if err != nil {
					return nil, fmt.Errorf("find the route to %s: %w", addr, err)
				}
				facing[addr] = kernel.ToAddr(routes[0].Src)
			}
			located[i].Next.Dst = netip.AddrPortFrom(facing[addr], far.Dst.Port())
		}
	}
	return located, avoidClashes(flows, located)
}

// avoidClashes moves a flow to another port at this end if its tuple is taken.
func avoidClashes(flows []Flow, ends []End) error {
	var unsettled []*End
	for i, e := range ends {
		if e.Next.Valid() && e.Next != flows[i].Far {
			unsettled = append(unsettled, &ends[i])
		}
	}
	chosen := map[network.Tuple]bool{}
	for len(unsettled) > 0 {
		taken, err := kernel.GetEntries(kernel.Collect(unsettled, func(e *End) network.Tuple { return e.Next }))
		if err != nil {
			return err
		}
		var again []*End
		for i, e := range unsettled {
			if taken[i] != nil || chosen[e.Next] {
				e.Next.Dst = netip.AddrPortFrom(e.Next.Dst.Addr(), max(e.Next.Dst.Port()+1, 1))
				again = append(again, e)
			} else {
				chosen[e.Next] = true
			}
		}
		unsettled = again
	}
	return nil
}

// Switch points the ends of flows at the replacement, which must send nothing on them before.
// It reports for each whether it has an end here. It may be repeated.
func (n Node) Switch(routes []Route) ([]bool, error) {
	tablesMu.RLock()
	defer tablesMu.RUnlock()
	ends, err := n.resolve(kernel.Collect(routes, func(r Route) network.Tuple { return r.Far }))
	if err != nil {
		return nil, fmt.Errorf("switch connections: %w", err)
	}
	switched := make([]bool, len(routes))
	inPods := map[*network.Pod][]kernel.Entry{}
	var onNode []kernel.Entry
	datagramEnds := map[network.Tuple]kernel.Entry{}
	var stale []network.Tuple
	var missing []int
	for i, e := range ends {
		r := routes[i]
		switch switched[i] = e.has(r.Flow); {
		case !switched[i]:
			missing = append(missing, i)
		case e.pod == nil:
			if onNode = append(onNode, e.entry(r)); e.renamed && r.Next.Protocol == network.UDP {
				datagramEnds[e.inner] = e.entry(r)
			}
		case r.Next.Dst.Addr() != r.Far.Dst.Addr():
			switched[i] = false
		default:
			inPods[e.pod] = append(inPods[e.pod], e.entry(r))
			stale = append(stale, r.Far)
			if r.Admitted {
				onNode = append(onNode, r.passage())
			}
		}
	}
	errs := []error{putOnNode(onNode, datagramEnds)}
	for pod, entries := range inPods {
		errs = append(errs, network.IgnoreGone(putEnds(*pod, entries)))
	}
	errs = append(errs, kernel.RemoveEntries(stale))

	earlier, err := n.resolve(kernel.Collect(missing, func(i int) network.Tuple { return routes[i].Next }))
	for i, e := range earlier {
		switched[missing[i]] = e.found
	}
	if err := errors.Join(append(errs, err)...); err != nil {
		return nil, fmt.Errorf("switch connections: %w", err)
	}
	return switched, nil
}

func (e end) entry(r Route) kernel.Entry {
	arriving := e.outfit.Arriving(r.Next)
	// A packet keeps the present address only if it finds a socket by its own header: a listener, or one without a peer.
	if e.bare && (e.socket == kernel.UnconnectedSocket || r.Next.Protocol == network.TCP && !r.Inbound) {
		arriving = r.Next
	}
	next := kernel.Joining(arriving, e.inner, r.idleTimeout())
	if e.pod != nil && e.socket == kernel.ConnectedSocket {
		next = whileSocketLasts(next)
	}
	if e.tracked != nil {
		next.Mark = e.tracked.Mark
	}
	if r.Inbound {
		return next.Reversed()
	}
	return next
}

// passage is the entry by which a node's stateful filters know the flow as one that they admitted.
func (r Route) passage() kernel.Entry {
	e := kernel.Joining(r.Next, r.Next.Reverse(), r.idleTimeout())
	if r.Inbound {
		return e.Reversed()
	}
	return e
}

// idleTimeout holds until the first packet. From then on the namespace's own timeouts do.
func (f Flow) idleTimeout() time.Duration {
	if f.Kind == Connected && f.Far.Protocol == network.TCP {
		return 24 * time.Hour
	}
	return 2 * time.Minute
}
