package connections

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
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

	mu    sync.Mutex
	links map[string]*link
}

// link is the way to one node. Only one goroutine uses it at a time.
type link struct {
	connectionsv1.PeerClient
	conn *grpc.ClientConn
	// silent keeps a node that did not answer before the pause from lengthening it.
	silent bool
	paths  map[path]bool
}

// path tells apart the ways to a node that a network may treat differently.
type path struct{ ipv6, toPod bool }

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
	l := &link{PeerClient: ownEnds{s.ends}, paths: map[path]bool{}}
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

// atEachNode calls all nodes at once. The findings of one that fails are reset.
func (s *surveyor) atEachNode(ctx context.Context, findings []finding, call func(context.Context, *link, []*finding) error) {
	groups := map[string][]*finding{}
	for i, f := range findings {
		if f.reset == "" {
			groups[f.node] = append(groups[f.node], &findings[i])
		}
	}
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for node, group := range groups {
		calls.Go(func() {
			l, err := s.link(node)
			if err == nil {
				err = call(ctx, l, group)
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

// readNodes keeps those that were read last if it fails.
func (s *surveyor) readNodes(ctx context.Context) (err error) {
	if s.policy != v1alpha1.ConnectionsReset {
		s.nodes, err = s.directory.refresh(ctx)
	}
	return err
}

// survey returns a finding for each flow.
func (s *surveyor) survey(ctx context.Context, listed []flows.Flow) []finding {
	owners := map[netip.Addr]string{}
	findings := kernel.Collect(listed, func(f flows.Flow) finding {
		peer := f.Far.Dst.Addr()
		if _, ok := owners[peer]; !ok {
			owners[peer] = s.nodes.owner(peer)
		}
		found := finding{Route: flows.Route{Flow: f}, node: owners[peer]}
		switch {
		case f.Kubelet, s.policy == v1alpha1.ConnectionsReset:
			found.reset = v1alpha1.ResetRequested
		case f.Hidden:
			found.node = s.sourceNode
		case found.node == "":
			found.reset = v1alpha1.ResetPeerUnknown
		}
		return found
	})
	s.atEachNode(ctx, findings, s.locate)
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
		case f.Admitted: // Any other meets policy anew, and has no path to lose.
			if open, err := s.pathIsOpen(ctx, l, f, path{f.Next.Dst.Addr().Is6(), end.GetInPod()}); err != nil {
				return err
			} else if !open {
				f.drop(v1alpha1.ResetPathBlocked)
			}
		}
	}
	return nil
}

// plausible keeps a node from drawing a flow to an address of its choice. The source node, which
// has had the whole pod, may.
func (s *surveyor) plausible(f *finding) bool {
	return slices.Contains(s.from.Addrs, f.Next.Src.Addr()) && alike(f.Far, f.Next) && (f.Hidden || f.Next.Dst.Addr() == f.Far.Dst.Addr())
}

func (s *surveyor) pathIsOpen(ctx context.Context, l *link, f *finding, p path) (bool, error) {
	if open, tested := l.paths[p]; tested {
		return open, nil
	}
	if _, err := l.Admit(ctx, &connectionsv1.AdmitRequest{Attempt: encodeAttempt(s.id), Flow: encodeFinding(f)}); err != nil {
		return false, err
	}
	if err := lock.AdmitPathTest(f.Route); err != nil {
		return false, err
	}
	open, err := lock.TestPath(s.from, f.Next)
	if err == nil {
		l.paths[p] = open
	}
	return open, err
}

// switchOver switches the other ends of the flows that are to be carried, and resets the findings
// of those that it cannot.
func (s *surveyor) switchOver(ctx context.Context, findings []finding) {
	s.atEachNode(ctx, findings, func(ctx context.Context, l *link, group []*finding) error {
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
func (k *Keeper) Predict(ctx context.Context, id attempt.ID, pod network.Pod, policy v1alpha1.ConnectionPolicy) (*v1alpha1.ConnectionReport, error) {
	census, err := k.takeCensus(pod)
	if err != nil {
		return nil, err
	}
	s := &surveyor{Keeper: k, id: id, policy: policy, sourceNode: k.node, from: pod}
	defer s.close()
	if err := s.readNodes(ctx); err != nil {
		return nil, err
	}
	census.Unaccepted = nil // A move waits for those.
	return tally(census, kernel.Collect(s.survey(ctx, census.Flows), finding.outcome)), nil
}
