package connections

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
)

const (
	// silencePatience is as long as Kubernetes waits before it takes a node for unreachable.
	silencePatience = 50 * time.Second
	knockTimeout    = 2 * time.Second
)

// lookout resets the carried connections that lead to a node which has gone. A node that is off sends no reset, and
// the program could not know that its connection ever depended on one.
type lookout struct {
	own       string
	directory Directory
	// watched holds the nodes by the addresses that connections lead to.
	watched map[netip.Addr]*sighting

	mu       sync.Mutex
	expected map[netip.Addr]*sighting
}

type sighting struct {
	node, agent string
	// heard is zero until the node has answered: a firewall may keep it from doing so.
	heard time.Time
}

// expect tells of connections that have just been carried. Their node may be deleted before the next look.
func (l *lookout) expect(nodes roster, findings []finding) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, f := range findings {
		if f.reset == "" && f.node != l.own {
			l.expected[f.Next.Dst.Addr()] = &sighting{node: f.node, agent: nodes.agents[f.node].Address, heard: time.Now()}
		}
	}
}

// takeExpected comes before the sweep whose connections the next look is given.
func (l *lookout) takeExpected() {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.Copy(l.watched, l.expected)
	clear(l.expected)
}

// look takes the pods, and for each the connections that have an end in it.
func (l *lookout) look(ctx context.Context, pods []network.Pod, carried [][]flows.Carried) error {
	before := l.watched
	l.watched = map[netip.Addr]*sighting{}
	var nodes roster
	sightings := map[string]*sighting{}
	for seen := range maps.Values(before) {
		sightings[seen.node] = seen
	}
	for _, connections := range carried {
		for _, c := range connections {
			if nodes.agents == nil {
				var err error
				if nodes, err = l.directory.read(ctx); err != nil {
					l.watched = before
					return err
				}
			}
			if node := nodes.owner(c.Via); node != "" && node != l.own {
				if sightings[node] == nil {
					sightings[node] = &sighting{node: node}
				}
				l.watched[c.Via], sightings[node].agent = sightings[node], nodes.agents[node].Address
			} else if node == "" && before[c.Via] != nil {
				l.watched[c.Via] = before[c.Via]
			}
		}
	}
	gone := l.findGone(ctx, nodes)
	var errs []error
	for i, pod := range pods {
		orphans := slices.DeleteFunc(slices.Clone(carried[i]), func(c flows.Carried) bool { return !gone[l.watched[c.Via]] })
		errs = append(errs, network.IgnoreGone(flows.Sever(pod, orphans)))
	}
	return errors.Join(errs...)
}

// findGone knocks at each node. One that is silent has gone if it was deleted, or has been silent for long.
func (l *lookout) findGone(ctx context.Context, nodes roster) map[*sighting]bool {
	gone := map[*sighting]bool{}
	began := time.Now()
	var knocks sync.WaitGroup
	for seen := range maps.Values(l.watched) {
		if _, knocked := gone[seen]; !knocked {
			gone[seen] = false
			knocks.Go(func() { seen.knock(ctx) })
		}
	}
	knocks.Wait()
	for seen := range gone {
		_, listed := nodes.agents[seen.node]
		gone[seen] = ctx.Err() == nil && seen.heard.Before(began) && (!listed || !seen.heard.IsZero() && time.Since(seen.heard) > silencePatience)
	}
	return gone
}

// knock takes a refusal for an answer, since the node carries connections without its agent.
func (s *sighting) knock(ctx context.Context) {
	conn, err := (&net.Dialer{Timeout: knockTimeout}).DialContext(ctx, "tcp", s.agent)
	if err == nil {
		_ = conn.Close()
	}
	if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
		s.heard = time.Now()
	}
}
