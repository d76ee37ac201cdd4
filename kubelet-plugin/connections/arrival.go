package connections

import (
	"context"
	"crypto/ed25519"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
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

const planFile = "connections-v1.pb"

// Arrival is the target's side of one attempt.
type Arrival struct {
	sourceKey ed25519.PublicKey
	dir       string
	inlet     *lock.Inlet

	mu sync.Mutex
	surveyor
	findings []finding
	loops    []flows.Loop
	// inherited means that the checkpoint was stored. unaccepted is known only then.
	inherited  bool
	unaccepted []flows.Flow
	// next maps the wire tuple of each carried flow to its new one. It is nil until the switch.
	next map[network.Tuple]network.Tuple
	lost []*connectionsv1.Tuple
}

// Expect gets ready for the connections of a migration's pod. dir is the attempt's work folder.
// The result must be closed, once the old address no longer forwards.
func (k *Keeper) Expect(id attempt.ID, m *v1alpha1.PodMigration, sourceKey ed25519.PublicKey, replacement network.Pod, dir string) (*Arrival, error) {
	a := &Arrival{sourceKey: sourceKey, dir: dir,
		surveyor: surveyor{Keeper: k, id: id, policy: m.ConnectionPolicy(), sourceNode: m.Status.SourceNode, from: replacement}}
	var err error
	if a.inlet, err = lock.OpenInlet(replacement); err != nil {
		return nil, err
	}
	k.arrivals.Store(id, a)
	return a, nil
}

// Recover is Switch for an agent that has restarted since the pod was restored.
func (k *Keeper) Recover(ctx context.Context, id attempt.ID, replacement network.Pod, dir string) {
	a := &Arrival{dir: dir, surveyor: surveyor{Keeper: k, id: id, from: replacement}}
	defer a.close()
	if err := a.load(); err == nil {
		a.Switch(ctx)
	} else if !errors.Is(err, fs.ErrNotExist) {
		log.FromContext(ctx).Error(err, "Failed to read which connections to carry")
	}
}

// Close ends the attempt's calls.
func (a *Arrival) Close(ctx context.Context) {
	a.arrivals.Delete(a.id)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unpin(ctx)
	a.close()
	a.inlet.Close()
}

func (a *Arrival) offer(ctx context.Context, request *connectionsv1.OfferRequest) (*connectionsv1.OfferResponse, error) {
	flows, err := decodeFlows(request.GetFlows())
	if err != nil {
		return nil, err
	}
	if a.next != nil {
		return nil, errors.New("the pod has resumed already")
	}
	if a.loops, err = decodeLoops(request.GetLoops()); err != nil {
		return nil, err
	}
	if request.GetResetAll() {
		a.policy = v1alpha1.ConnectionsReset // A standby was expected before its move was known.
	}
	if !request.GetLast() {
		if err := a.readNodes(ctx); err != nil {
			return nil, err
		}
	}
	a.findings = a.survey(ctx, flows, apiPatience)
	if request.GetLast() {
		err = a.save()
	} else if slices.ContainsFunc(a.findings, func(f finding) bool { return f.reset == v1alpha1.ResetPeerMoving }) {
		a.unpin(ctx) // The source will wait and offer again. Meanwhile it is the others' turn.
	}
	return &connectionsv1.OfferResponse{Outcomes: kernel.Collect(a.findings, finding.outcome)}, err
}

// save need not reach the disk: a pod does not outlast its node's crash either.
func (a *Arrival) save() error {
	plan := &connectionsv1.Plan{Loops: kernel.Collect(a.loops, encodeLoop), Agents: map[string]*connectionsv1.Agent{}}
	for _, f := range a.findings {
		flow := encodeRoute(f.Route)
		flow.Node = f.node
		plan.Flows = append(plan.Flows, flow)
		if agent, ok := a.nodes.agents[f.node]; ok && plan.GetAgents()[f.node] == nil {
			plan.Agents[f.node] = &connectionsv1.Agent{Address: agent.Address, Key: agent.Key}
		}
	}
	data, err := proto.Marshal(plan)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(a.dir, planFile), data, 0o600)
}

func (a *Arrival) load() error {
	data, err := os.ReadFile(filepath.Join(a.dir, planFile))
	if err != nil {
		return err
	}
	plan := &connectionsv1.Plan{}
	if err := proto.Unmarshal(data, plan); err != nil {
		return err
	}
	routes, err := decodeRoutes(plan.GetFlows())
	if err != nil {
		return err
	}
	for i, r := range routes {
		f := finding{Route: r, node: plan.GetFlows()[i].GetNode()}
		if !r.Next.Valid() {
			f.reset = v1alpha1.ResetPeerNotFound
		}
		a.findings = append(a.findings, f)
	}
	a.nodes.agents = map[string]transfer.Peer{}
	for node, agent := range plan.GetAgents() {
		a.nodes.agents[node] = transfer.Peer{Address: agent.GetAddress(), Key: agent.GetKey()}
	}
	a.loops, err = decodeLoops(plan.GetLoops())
	return err
}

// Switch makes both ends of each connection, after the commit and before the lock is released.
// It does not fail: what cannot be carried is reset.
func (a *Arrival) Switch(ctx context.Context) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.next != nil {
		return
	}
	a.next = map[network.Tuple]network.Tuple{}
	planned := slices.Clone(a.findings)
	// An agent that is stopping must not give connections up: its successor will carry them.
	err := a.carry(context.WithoutCancel(ctx), a.findings, a.loops)
	a.lookout.expect(a.nodes, a.findings)
	var aborted []flows.Flow
	for i, f := range a.findings {
		if f.reset == "" && err == nil {
			a.next[f.Wire] = f.Next
			continue
		}
		aborted = append(aborted, f.Flow)
		if planned[i].reset == "" {
			a.lost = append(a.lost, encodeTuple(f.Wire))
		}
	}
	// Without the file, a restart leaves the connections alone once they are in use.
	if err := errors.Join(err, flows.Abort(a.from, aborted), os.RemoveAll(filepath.Join(a.dir, planFile))); err != nil {
		log.FromContext(ctx).Error(err, "Failed to carry the pod's connections")
	}
}

// carry works on this node's ends while the other nodes work on theirs.
func (a *Arrival) carry(ctx context.Context, findings []finding, loops []flows.Loop) error {
	var routes, crossing []flows.Route
	for _, f := range findings {
		if f.reset == "" {
			routes = append(routes, f.Route)
			if f.node != a.node {
				crossing = append(crossing, f.Route)
			}
		}
	}
	var switching sync.WaitGroup
	defer switching.Wait()
	switching.Go(func() { a.switchOver(ctx, findings) })
	return errors.Join(flows.Admit(crossing), flows.Carry(a.from, routes, loops))
}

var errNotResumed = errors.New("the pod has not resumed here")

func (a *Arrival) deliver(_ context.Context, request *connectionsv1.DeliverRequest) (*connectionsv1.DeliverResponse, error) {
	if a.next == nil {
		return nil, errNotResumed
	}
	for _, frame := range request.GetFrames() {
		if next, carried := a.next[kernel.Frame(frame).Tuple().Reverse()]; carried {
			a.inlet.Deliver(frame, next.Reverse())
		}
	}
	return &connectionsv1.DeliverResponse{Lost: a.lost}, nil
}

func (a *Arrival) open(ctx context.Context, request *connectionsv1.OpenRequest) (*connectionsv1.OpenResponse, error) {
	if a.next == nil {
		return nil, errNotResumed
	}
	listed, err := decodeFlows(request.GetFlows())
	if err != nil || len(listed) != len(request.GetFrames()) {
		return nil, errMalformed
	}
	for i, frame := range request.GetFrames() {
		if syn := kernel.Frame(frame); listed[i].Kind != flows.Opening || !syn.Opens() || syn.Tuple().Reverse() != listed[i].Wire {
			return nil, errMalformed
		}
	}
	findings := a.survey(ctx, listed, 0)
	if err := a.carry(ctx, findings, nil); err != nil {
		return nil, err
	}
	for i, f := range findings {
		if f.reset == "" {
			a.inlet.Deliver(request.GetFrames()[i], f.Next.Reverse())
		}
	}
	return &connectionsv1.OpenResponse{Carried: kernel.Collect(findings, func(f finding) bool { return f.reset == "" })}, nil
}

// arrivalService serves each Arrival to its source.
type arrivalService struct {
	connectionsv1.UnimplementedArrivalServer
	keeper *Keeper
}

func serve[Request interface{ GetAttempt() *connectionsv1.Attempt }, Response any](
	ctx context.Context, k *Keeper, request Request, call func(*Arrival, context.Context, Request) (*Response, error),
) (*Response, error) {
	found, _ := k.arrivals.Load(decodeAttempt(request.GetAttempt()))
	a, ok := found.(*Arrival)
	if !ok || !a.sourceKey.Equal(transfer.CallerKey(ctx)) {
		return nil, errDenied
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return call(a, ctx, request)
}

func (s arrivalService) Offer(ctx context.Context, request *connectionsv1.OfferRequest) (*connectionsv1.OfferResponse, error) {
	return serve(ctx, s.keeper, request, (*Arrival).offer)
}

func (s arrivalService) Deliver(ctx context.Context, request *connectionsv1.DeliverRequest) (*connectionsv1.DeliverResponse, error) {
	return serve(ctx, s.keeper, request, (*Arrival).deliver)
}

func (s arrivalService) Open(ctx context.Context, request *connectionsv1.OpenRequest) (*connectionsv1.OpenResponse, error) {
	return serve(ctx, s.keeper, request, (*Arrival).open)
}
