package connections

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

// Offered follows AwaitOffer.
func (d *Departure) Offered() (attempt.Connections, error) { return store(d.census, d.policy) }

// Store is for a frozen and locked pod that has no Departure any more.
func (k *Keeper) Store(id attempt.ID, pod journal.Pod) (attempt.Connections, error) {
	census, err := k.takeCensus(id, pod)
	if err != nil {
		return attempt.Connections{}, err
	}
	return store(census, v1alpha1.ConnectionsKeep)
}

func store(census flows.Census, policy v1alpha1.ConnectionPolicy) (stored attempt.Connections, err error) {
	offer := &connectionsv1.OfferRequest{Flows: kernel.Collect(census.Flows, encodeFlow), Loops: kernel.Collect(census.Loops, encodeLoop), Last: true,
		ResetAll: policy == v1alpha1.ConnectionsReset}
	if stored.Offer, err = proto.Marshal(offer); err != nil {
		return stored, err
	}
	stored.Unaccepted, err = proto.Marshal(&connectionsv1.Plan{Flows: kernel.Collect(census.Unaccepted, encodeFlow)})
	return stored, err
}

// Inherit takes the place of the source's offers, when the source's pod is gone.
func (a *Arrival) Inherit(ctx context.Context, stored attempt.Connections) (err error) {
	offer, unaccepted := &connectionsv1.OfferRequest{}, &connectionsv1.Plan{}
	if proto.Unmarshal(stored.Offer, offer) != nil || proto.Unmarshal(stored.Unaccepted, unaccepted) != nil {
		return errMalformed
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.inherited = true
	if a.unaccepted, err = decodeFlows(unaccepted.GetFlows()); err != nil {
		return err
	}
	if err := a.readNodes(ctx); err != nil {
		log.FromContext(ctx).Error(err, "Failed to read the MigrationNodes; no peer will be found")
	}
	_, err = a.offer(ctx, offer)
	return err
}

// Unheard returns the sockets' tuples of inherited connections, for which no source has held packets.
func (a *Arrival) Unheard() []network.Tuple {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.inherited {
		return nil
	}
	return kernel.Collect(a.findings, func(f finding) network.Tuple { return f.Socket })
}

// Report says what became of inherited connections, after Switch.
func (a *Arrival) Report() *v1alpha1.ConnectionReport {
	a.mu.Lock()
	defer a.mu.Unlock()
	listed := kernel.Collect(a.findings, func(f finding) flows.Flow { return f.Flow })
	return tally(flows.Census{Flows: listed, Loops: a.loops, Unaccepted: a.unaccepted}, kernel.Collect(a.findings, finding.outcome))
}

// nowhere is the target of a pod that goes to the snapshot store. It is only ever offered connections.
type nowhere struct{ connectionsv1.ArrivalClient }

func (nowhere) Offer(_ context.Context, request *connectionsv1.OfferRequest, _ ...grpc.CallOption) (*connectionsv1.OfferResponse, error) {
	reset := finding{reset: v1alpha1.ResetRequested}.outcome()
	return &connectionsv1.OfferResponse{Outcomes: slices.Repeat([]*connectionsv1.Outcome{reset}, len(request.GetFlows()))}, nil
}
