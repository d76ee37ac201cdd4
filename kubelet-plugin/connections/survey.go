package connections

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	"drover.dev/drover/transfer"
)

// peerTimeout is how long the agent of a peer's node is given for a call.
const peerTimeout = 3 * time.Second

// surveyor finds the other ends of a pod's flows, and tests the paths to them from a pod on this node.
type surveyor struct {
	*Keeper
	id         attempt.ID
	policy     v1alpha1.ConnectionPolicy
	sourceNode string
	from       network.Pod
	nodes      roster
	// services holds the endpoints behind each address that is no node's.
	services map[netip.AddrPort][]netip.AddrPort

	mu    sync.Mutex
	links map[string]*link
}

// link is the way to one node. Only one goroutine uses it at a time.
type link struct {
	connectionsv1.PeerClient
	conn *grpc.ClientConn
	// silent keeps a node that did not answer before the pause from lengthening it.
	silent bool
	// open holds the outcome of the path test to each address.
	open map[netip.Addr]bool
}

// finding is what is to become of a flow.
type finding struct {
	// Next is zero unless the flow is to be carried.
	flows.Route
	node    string
	relayed bool
	reset   v1alpha1.ResetReason
}

func (s *surveyor) link(node string) (*link, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l, ok := s.links[node]; ok {
		return l, nil
	}
	l := &link{PeerClient: ownEnds{s.ends}, open: map[netip.Addr]bool{}}
	if node != s.node {
		var err error
		if l.conn, err = transfer.Connect(s.identity, s.nodes.agents[node]); err != nil {
			return nil, err
		}
		l.PeerClient = connectionsv1.NewPeerClient(l.conn)
	}
	if s.links == nil {
		s.links = map[string]*link{}
	}
	s.links[node] = l
	return l, nil
}

func (s *surveyor) close() {
	for _, l := range s.links {
		if l.conn != nil {
			_ = l.conn.Close()
		}
	}
	s.links = nil
}

// atEachNode calls all nodes at once. The findings of one that fails are reset. One that waits for the API server is
// asked again, for as long as there is patience.
func (s *surveyor) atEachNode(ctx context.Context, findings []finding, patience time.Duration, call func(context.Context, *link, []*finding) error) {
	groups := map[string][]*finding{}
	for i, f := range findings {
		if f.reset == "" {
			groups[f.node] = append(groups[f.node], &findings[i])
		}
	}
	deadline := time.Now().Add(patience)
	var calls sync.WaitGroup
	for node, group := range groups {
		calls.Go(func() {
			l, err := s.link(node)
			for again := err == nil; again; again = status.Code(err) == status.Code(errAwaitsAPI) && time.Now().Before(deadline) {
				ctx, cancel := context.WithTimeout(ctx, peerTimeout)
				err = call(ctx, l, group)
				cancel()
				// The pause is not to wait as long again.
				l.silent = l.silent || patience > 0 && status.Code(err) == status.Code(errAwaitsAPI) && !time.Now().Before(deadline)
			}
			if err != nil {
				log.FromContext(ctx).Error(err, "Cannot carry the connections with a node", "node", node, "connections", len(group))
				for _, f := range group {
					f.drop(v1alpha1.ResetPeerUnreachable)
				}
			}
		})
	}
	calls.Wait()
}

func (f *finding) drop(why v1alpha1.ResetReason) { f.Next, f.reset = network.Tuple{}, why }

func encodeFinding(f *finding) *connectionsv1.Flow { return encodeRoute(f.Route) }

func (s *surveyor) readNodes(ctx context.Context) (err error) {
	if s.policy != v1alpha1.ConnectionsReset {
		s.nodes, err = s.directory.read(ctx)
	}
	return err
}

// survey returns a finding for each flow.
func (s *surveyor) survey(ctx context.Context, listed []flows.Flow, patience time.Duration) []finding {
	owners := map[netip.Addr]string{}
	ownerOf := func(t network.Tuple) string {
		if _, ok := owners[t.Dst.Addr()]; !ok {
			owners[t.Dst.Addr()] = s.nodes.owner(t.Dst.Addr())
		}
		return owners[t.Dst.Addr()]
	}
	var unmasked []int
	findings := kernel.Collect(listed, func(f flows.Flow) finding { return finding{Route: flows.Route{Flow: f}, node: ownerOf(f.Far)} })
	for i := range findings {
		switch f := &findings[i]; {
		case f.Kubelet, s.policy == v1alpha1.ConnectionsReset:
			f.reset = v1alpha1.ResetRequested
		case kernel.IsEgressOnly(f.Socket.Src.Addr()):
			f.reset = v1alpha1.ResetFurtherLink
		case f.Strange:
			f.reset = v1alpha1.ResetHeldOutside
		case f.Hidden && f.Kind != flows.Opening && ownerOf(f.Masked) != "" && ownerOf(f.Masked) != s.sourceNode:
			f.node, f.Far, unmasked = ownerOf(f.Masked), f.Masked, append(unmasked, i)
		case f.Hidden:
			f.node = s.sourceNode
		case f.node == "":
			f.reset = v1alpha1.ResetPeerUnknown
		}
	}
	s.atEachNode(ctx, findings, patience, s.locate)

	// What the peer's node cannot take over, the source node goes on translating.
	unmasked = slices.DeleteFunc(unmasked, func(i int) bool { return findings[i].reset == "" })
	relayed := kernel.Collect(unmasked, func(i int) finding { return finding{Route: flows.Route{Flow: listed[i]}, node: s.sourceNode} })
	s.atEachNode(ctx, relayed, patience, s.locate)
	for n, i := range unmasked {
		findings[i] = relayed[n]
	}

	guesses := s.guesses(ctx, findings)
	tried := kernel.Collect(guesses, func(g guess) finding { return g.finding })
	s.atEachNode(ctx, tried, patience, s.locate)
	for n, g := range guesses {
		if reset := tried[n].reset; reset != v1alpha1.ResetPeerNotFound && findings[g.of].reset != "" {
			findings[g.of] = tried[n]
		}
	}
	return findings
}

func (s *surveyor) locate(ctx context.Context, l *link, group []*finding) error {
	if l.silent {
		return errors.New("its agent did not answer earlier")
	}
	response, err := l.Locate(ctx, &connectionsv1.LocateRequest{Attempt: encodeAttempt(s.id), Flows: kernel.Collect(group, encodeFinding)})
	if err != nil {
		l.silent = ctx.Err() != nil
		return err
	}
	if len(response.GetEnds()) != len(group) {
		return errMalformed
	}
	for i, end := range response.GetEnds() {
		f := group[i]
		f.Next, f.relayed = decodeTuple(end.GetNext()), end.GetRelayed()
		switch {
		case end.GetMoving():
			f.drop(v1alpha1.ResetPeerMoving)
		case !f.Next.Valid():
			f.drop(v1alpha1.ResetPeerNotFound)
		case !s.plausible(f):
			return errMalformed
		}
	}
	return s.testPaths(ctx, l, group)
}

// plausible keeps a node from drawing a flow to an address that is not its own. The source node, which
// has had the whole pod, may.
func (s *surveyor) plausible(f *finding) bool {
	to := f.Next.Dst.Addr()
	return slices.Contains(s.from.Addrs, f.Next.Src.Addr()) && alike(f.Far, f.Next) &&
		(to == f.Far.Dst.Addr() || f.Hidden && (f.node == s.sourceNode || s.nodes.owner(to) == f.node))
}

// switchOver switches the other ends of the flows that are to be carried, and resets the findings
// of those that it cannot.
func (s *surveyor) switchOver(ctx context.Context, findings []finding) {
	s.atEachNode(ctx, findings, 0, func(ctx context.Context, l *link, group []*finding) error {
		// An agent that is restarting is worth the wait.
		response, err := l.Switch(ctx, &connectionsv1.SwitchRequest{Attempt: encodeAttempt(s.id), Flows: kernel.Collect(group, encodeFinding)}, grpc.WaitForReady(true))
		if err != nil {
			return err
		}
		if len(response.GetSwitched()) != len(group) {
			return errMalformed
		}
		for i, switched := range response.GetSwitched() {
			if !switched {
				group[i].drop(v1alpha1.ResetPeerNotFound)
			}
		}
		return nil
	})
}

// unpin lets the peers move again. A node that does not hear of it finds out after pinLifetime.
func (s *surveyor) unpin(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for _, l := range s.links {
		if !l.silent {
			calls.Go(func() { _, _ = l.Switch(ctx, &connectionsv1.SwitchRequest{Attempt: encodeAttempt(s.id)}) })
		}
	}
	calls.Wait()
}

// Predict says what a move would do with the pod's connections now. It tests the paths from the
// pod's present node, since the next one is not known.
func (k *Keeper) Predict(ctx context.Context, id attempt.ID, pod journal.Pod, policy v1alpha1.ConnectionPolicy) (*v1alpha1.ConnectionReport, error) {
	census, err := k.takeCensus(id, pod)
	if err != nil {
		return nil, err
	}
	s := &surveyor{Keeper: k, id: id, policy: policy, sourceNode: k.node, from: pod.Network()}
	defer s.close()
	if err := s.readNodes(ctx); err != nil {
		return nil, err
	}
	census.Unaccepted = nil // A move waits for those.
	return tally(census, kernel.Collect(s.survey(ctx, census.Flows, apiPatience), finding.outcome)), nil
}
