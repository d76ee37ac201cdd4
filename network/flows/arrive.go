package flows

import (
	"fmt"
	"net/netip"
	"slices"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// Carry makes the replacement's ends of flows and loops, once their sockets are restored and
// before its lock is released. It may be repeated until then.
func Carry(pod network.Pod, routes []Route, loops []Loop) error {
	tablesMu.RLock()
	defer tablesMu.RUnlock()
	if len(routes)+len(loops) == 0 {
		return nil
	}
	outfit, err := address.OutfitOf(pod)
	if err != nil {
		return err
	}
	var entries []kernel.Entry
	for _, r := range routes {
		if r.Kind == Opening {
			continue // Its socket will be made for the new tuple.
		}
		sends, answer := r.Socket, outfit.Arriving(r.Next.Reverse())
		if sends.Src.Addr().IsUnspecified() {
			sends.Src = netip.AddrPortFrom(answer.Dst.Addr(), sends.Src.Port())
		}
		e := kernel.Joining(sends, answer, r.idleTimeout())
		e.Mark = r.Mark
		// A node forgets a UDP flow that is idle. The socket must then send to its peer again, and not to that node.
		if r.Kind == Connected && (!r.Hidden || sends.Protocol == network.TCP) {
			e = whileSocketLasts(e)
		}
		if r.Inbound {
			e = e.Reversed()
		}
		entries = append(entries, e)
	}
	for _, loop := range loops {
		if from := loop.Server.Src; from.Addr().IsUnspecified() {
			present, _ := kernel.SameFamily(pod.Addrs, from.Addr())
			loop.Server.Src = netip.AddrPortFrom(outfit.Inner(present), from.Port())
		}
		e := whileSocketLasts(kernel.Joining(loop.Client, loop.Server, 0))
		e.Mark = loopMark
		entries = append(entries, e)
	}
	if err := putEnds(pod, entries); err != nil {
		return fmt.Errorf("carry connections: %w", err)
	}
	return nil
}

// Admit lets flows whose other end is on another node pass this node's stateful filters, as they
// passed those of the node that the pod has left.
func Admit(routes []Route) error {
	routes = slices.DeleteFunc(slices.Clone(routes), func(r Route) bool { return !r.Admitted })
	if err := kernel.PutEntries(kernel.Collect(routes, Route.passage)); err != nil {
		return fmt.Errorf("admit connections: %w", err)
	}
	return nil
}

// Abort ends TCP connections that are not carried. The program gets ECONNABORTED, and the peer a
// reset if the lock lets it pass, as it does once it forwards.
func Abort(pod network.Pod, flows []Flow) error {
	if len(flows) == 0 {
		return nil
	}
	sockets := kernel.Collect(flows, func(f Flow) network.Tuple { return f.Socket })
	if err := pod.Enter(func() error { return kernel.Abort(sockets) }); err != nil {
		return fmt.Errorf("abort connections: %w", err)
	}
	return nil
}
