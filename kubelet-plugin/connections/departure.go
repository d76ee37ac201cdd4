package connections

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
	"drover.dev/drover/transfer"
)

const (
	// turnPatience is how long a move waits for those of its peers. After that, connections with
	// a peer that is still in its pause are reset.
	turnPatience = 30 * time.Second
	turnInterval = 50 * time.Millisecond
	// acceptPatience is the longest that new connections are held back, before the pause, for the program
	// to accept those that are waiting.
	acceptPatience = 2 * time.Second
)

// Departure is the source's side of one attempt. Its methods are called in order, and Close in any case.
type Departure struct {
	keeper  *Keeper
	id      attempt.ID
	policy  v1alpha1.ConnectionPolicy
	subject journal.Pod
	pod     network.Pod
	lock    *lock.Lock
	target  connectionsv1.ArrivalClient

	offering sync.WaitGroup
	offerErr error
	census   flows.Census
	outcomes []*connectionsv1.Outcome

	relaying     sync.WaitGroup
	stopRelaying context.CancelFunc
	// opened counts the connections that were opened to the old address after the commit.
	opened atomic.Int64
}

// Depart does nothing to the pod yet. Without a target, no connection is carried.
func (k *Keeper) Depart(id attempt.ID, policy v1alpha1.ConnectionPolicy, pod journal.Pod, lock *lock.Lock, target grpc.ClientConnInterface) *Departure {
	d := &Departure{keeper: k, id: id, policy: policy, subject: pod, pod: pod.Network(), lock: lock, target: nowhere{}, stopRelaying: func() {}}
	if target != nil {
		d.target = connectionsv1.NewArrivalClient(target)
	}
	return d
}

// Rehearse has the peers found and the paths tested while the pod runs. It returns when it is this
// pod's turn: no peer is in the pause of a move, and none will begin one.
func (d *Departure) Rehearse(ctx context.Context) error {
	for began := time.Now(); ; {
		late := time.Since(began) > turnPatience
		if d.keeper.turns.take(d.pod.UID, late) {
			if err := d.offer(ctx, false); err != nil || late || !slices.ContainsFunc(d.outcomes, peerMoves) {
				return err
			}
			d.keeper.turns.yield(d.pod.UID)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(wait.Jitter(turnInterval, 2)):
		}
	}
}

func peerMoves(o *connectionsv1.Outcome) bool {
	return o.GetResetReason() == string(v1alpha1.ResetPeerMoving)
}

func (d *Departure) offer(ctx context.Context, last bool) error {
	census, err := d.keeper.takeCensus(d.id, d.subject)
	if err != nil {
		return err
	}
	response, err := d.target.Offer(ctx, &connectionsv1.OfferRequest{
		Attempt: encodeAttempt(d.id), Flows: kernel.Collect(census.Flows, encodeFlow), Loops: kernel.Collect(census.Loops, encodeLoop), Last: last, ResetAll: d.policy == v1alpha1.ConnectionsReset,
	}, transfer.Repeatable{})
	if err == nil && len(response.GetOutcomes()) != len(census.Flows) {
		err = errMalformed
	}
	if err != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "offer the pod's connections to the target: %v", err)
	}
	d.census, d.outcomes = census, response.GetOutcomes()
	return nil
}

// Drain comes right before the pause.
func (d *Departure) Drain(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, acceptPatience)
	defer cancel()
	return d.lock.Drain(ctx)
}

// BeginOffer offers the connections of the frozen and locked pod, in the background.
func (d *Departure) BeginOffer(ctx context.Context) {
	d.offering.Go(func() {
		if d.offerErr = d.offer(ctx, true); d.offerErr == nil {
			carried, _ := d.sorted()
			d.offerErr = d.lock.Spare(carried, d.census.Closing)
		}
	})
}

// AwaitOffer must return nil before the commit. Its report says what will become of the connections.
func (d *Departure) AwaitOffer() (report *v1alpha1.ConnectionReport, err error) {
	if d.offering.Wait(); d.offerErr != nil {
		err = fmt.Errorf("carry the pod's connections: %w", d.offerErr)
	}
	return tally(d.census, d.outcomes), err
}

// sorted parts the flows by the outcome of the last offer.
func (d *Departure) sorted() (carried, uncarried []flows.Flow) {
	uncarried = slices.Clone(d.census.Unaccepted)
	for i, f := range d.census.Flows {
		if d.outcomes[i].GetResetReason() == "" {
			carried = append(carried, f)
		} else {
			uncarried = append(uncarried, f)
		}
	}
	return carried, uncarried
}

// Close leaves the lock to the caller. After Forward, the old address goes on forwarding without the agent.
func (d *Departure) Close() {
	d.offering.Wait()
	d.stopRelaying()
	d.relaying.Wait()
	d.keeper.turns.yield(d.pod.UID)
}
