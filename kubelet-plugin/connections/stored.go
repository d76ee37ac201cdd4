package connections

import (
	"context"

	"google.golang.org/protobuf/proto"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

// Stored is a frozen pod's connections, as a stored checkpoint has them.
type Stored struct {
	// Offer is the last OfferRequest.
	Offer []byte `json:"offer"`
	// Unaccepted is a Plan whose flows no process held.
	Unaccepted []byte `json:"unaccepted,omitempty"`
}

// Store follows AwaitOffer.
func (d *Departure) Store() (Stored, error) { return store(d.census) }

// Store is for a frozen and locked pod that has no Departure any more.
func (k *Keeper) Store(pod network.Pod) (Stored, error) {
	census, err := k.takeCensus(pod)
	if err != nil {
		return Stored{}, err
	}
	return store(census)
}

func store(census network.Census) (stored Stored, err error) {
	offer := &connectionsv1.OfferRequest{Flows: each(census.Flows, encodeFlow), Loops: each(census.Loops, encodeLoop), Last: true}
	if stored.Offer, err = proto.Marshal(offer); err != nil {
		return stored, err
	}
	stored.Unaccepted, err = proto.Marshal(&connectionsv1.Plan{Flows: each(census.Unaccepted, encodeFlow)})
	return stored, err
}

// Inherit takes the place of the source's offers, when the source's pod is gone.
func (a *Arrival) Inherit(ctx context.Context, stored Stored) (err error) {
	offer, unaccepted := &connectionsv1.OfferRequest{}, &connectionsv1.Plan{}
	if proto.Unmarshal(stored.Offer, offer) != nil || proto.Unmarshal(stored.Unaccepted, unaccepted) != nil {
		return errMalformed
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.unaccepted, err = decodeFlows(unaccepted.GetFlows()); err != nil {
		return err
	}
	if a.nodes, err = a.directory.refresh(ctx); err != nil {
		log.FromContext(ctx).Error(err, "Failed to read the MigrationNodes; peers are sought by what was read last")
	}
	_, err = a.offer(ctx, offer)
	return err
}

// Report says what became of inherited connections, after Switch.
func (a *Arrival) Report() *v1alpha1.ConnectionReport {
	a.mu.Lock()
	defer a.mu.Unlock()
	flows := each(a.findings, func(f finding) network.Flow { return f.Flow })
	return tally(network.Census{Flows: flows, Loops: a.loops, Unaccepted: a.unaccepted}, each(a.findings, finding.outcome))
}
