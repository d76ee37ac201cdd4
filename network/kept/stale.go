package kept

import (
	"errors"
	"maps"
	"net/netip"
	"time"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// relayPatience is how long a pod's old sandbox is given to pass on the SYNs that it has.
const relayPatience = 10 * time.Second

// staleFlows finds the conntrack entries that lead elsewhere than their kept address does now.
type staleFlows struct {
	// relayedUntil has the addresses whose unanswered SYNs are the move's to carry. It rewrites their entries, and a
	// removal at that time would cut a connection that has just been opened.
	relayedUntil map[netip.Addr]time.Time
}

func (s *staleFlows) note(before, routes Routes, now time.Time) {
	if s.relayedUntil == nil {
		s.relayedUntil = map[netip.Addr]time.Time{}
	}
	for kept := range routes.without(before) {
		if resumed(kept, before, routes) {
			delete(s.relayedUntil, kept) // The pod ran nowhere.
		} else {
			s.relayedUntil[kept] = now.Add(relayPatience)
		}
	}
}

// forget makes the kernel translate those flows anew. It spares an open TCP connection, and UDP while the pod is paused.
// It looks only at addresses that have news: a move points flows at the replacement before their address follows.
func (s *staleFlows) forget(before, routes Routes, now time.Time) error {
	relayEnded := map[netip.Addr]bool{}
	for kept, until := range s.relayedUntil {
		if now.After(until) {
			relayEnded[kept] = true
			delete(s.relayedUntil, kept)
		}
	}
	if len(relayEnded) == 0 && maps.Equal(before, routes) {
		return nil
	}
	entries, err := kernel.ListEntries()
	var stale []network.Tuple
	for _, e := range entries {
		dialled := e.Original.Dst.Addr()
		present, isKept := routes[dialled]
		earlier, wasKept := before[dialled]
		changed := isKept != wasKept || present != earlier
		abandoned := e.Status&kernel.StatusSeenReply == 0 && s.relayedUntil[dialled].IsZero()
		astray := (present.IsValid() || wasKept && !isKept) && e.Reply.Src.Addr() != present
		if astray && (abandoned && (changed || relayEnded[dialled]) || changed && e.Original.Protocol == network.UDP) {
			stale = append(stale, e.Original)
		} else if abandoned && e.Original.Protocol == network.TCP && resumed(e.Reply.Src.Addr(), before, routes) {
			stale = append(stale, e.Original) // A Service sent it to the old pod as that was frozen.
		}
	}
	return errors.Join(err, kernel.RemoveEntries(stale))
}
