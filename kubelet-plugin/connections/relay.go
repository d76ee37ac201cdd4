package connections

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

const (
	// relayTimeout leaves the target time to wait for two calls to a peer's node.
	relayTimeout = 3 * peerTimeout
	relayPoll    = 50 * time.Millisecond
	// deliveryBytes lets the target begin with the first frames while the rest are on their way.
	deliveryBytes = 256 << 10
	// seenMemory is how long a copy of a segment is known for one.
	seenMemory = 10 * time.Second
)

// relay passes on what still comes to the old address.
type relay struct {
	*Departure
	carried map[network.Tuple]bool
	// seen and seenBefore hold the segments of this period of seenMemory, and of the last.
	seen, seenBefore map[kernel.Transmission]bool
	period           time.Time
}

// Forward follows the target's resuming. It hands over the packets that were held, resets the
// connections that were not carried, and until Close points new ones at the replacement.
// Its report says what has become of the connections.
func (d *Departure) Forward(ctx context.Context, to []netip.Addr) (*v1alpha1.ConnectionReport, error) {
	defer d.keeper.turns.yield(d.pod.UID)
	if d.policy == v1alpha1.ConnectionsReset {
		err := d.lock.Forward(to)
		return tally(d.census, d.outcomes), err
	}
	r := &relay{Departure: d, carried: map[network.Tuple]bool{}}
	offered, _ := d.sorted()
	for _, f := range offered {
		r.carried[f.Wire] = true
	}
	held, err := d.lock.Held(0)
	ofCarried, rest := r.split(held)
	ofCarried, lost, deliveryErr := r.deliverSome(ctx, ofCarried)
	err = errors.Join(err, deliveryErr, r.giveUp(lost), d.lock.Intercept(to))

	ctx, d.stopRelaying = context.WithCancel(ctx)
	carried, uncarried := d.sorted()
	d.relaying.Go(func() {
		stopRenewing := attempt.Every(ctx, lock.InterceptLease/4, func(context.Context) { _ = d.lock.KeepIntercepting() })
		err := r.run(ctx, ofCarried, rest, carried)
		stopRenewing()
		if err := errors.Join(err, d.lock.Forward(to)); err != nil {
			log.FromContext(ctx).Error(err, "Failed to pass on what came to the old address")
		}
	})
	err = errors.Join(err, flows.Abort(d.pod, uncarried))
	return tally(d.census, d.outcomes), err
}

// Opened returns how many connections have come to the old address since Forward. A nil Departure has seen none.
func (d *Departure) Opened() int64 {
	if d == nil {
		return 0
	}
	return d.opened.Load()
}

// split leaves out retransmissions, which in a long pause are most of what is held.
func (r *relay) split(frames []kernel.Frame) (ofCarried, rest []kernel.Frame) {
	if time.Since(r.period) > seenMemory {
		r.seen, r.seenBefore, r.period = map[kernel.Transmission]bool{}, r.seen, time.Now()
	}
	for _, frame := range frames {
		if id, known := frame.Transmission(); known {
			if r.seen[id] || r.seenBefore[id] {
				continue
			}
			r.seen[id] = true
		}
		if r.carried[frame.Tuple().Reverse()] && !frame.Opens() {
			ofCarried = append(ofCarried, frame)
		} else {
			rest = append(rest, frame)
		}
	}
	return ofCarried, rest
}

// deliverSome makes one call, and returns the frames that are left and the flows that the target could not switch.
func (r *relay) deliverSome(ctx context.Context, frames []kernel.Frame) ([]kernel.Frame, []*connectionsv1.Tuple, error) {
	ctx, cancel := context.WithTimeout(ctx, relayTimeout)
	defer cancel()
	request := &connectionsv1.DeliverRequest{Attempt: encodeAttempt(r.id)}
	for size := 0; len(frames) > 0 && size < deliveryBytes; frames = frames[1:] {
		request.Frames = append(request.Frames, frames[0])
		size += len(frames[0])
	}
	response, err := r.target.Deliver(ctx, request)
	return frames, response.GetLost(), err
}

// giveUp lets the forward reset flows that were to be carried.
func (r *relay) giveUp(lost []*connectionsv1.Tuple) error {
	for _, wire := range lost {
		delete(r.carried, decodeTuple(wire))
	}
	var listed []flows.Flow
	for i, f := range r.census.Flows {
		if r.outcomes[i].GetResetReason() == "" && !r.carried[f.Wire] {
			r.outcomes[i] = &connectionsv1.Outcome{ResetReason: string(v1alpha1.ResetPeerUnreachable)}
			listed = append(listed, f)
		}
	}
	return r.lock.Unspare(listed)
}

// run begins with the frames that are left from the pause, and the flows that were carried in it.
func (r *relay) run(ctx context.Context, ofCarried, rest []kernel.Frame, carried []flows.Flow) error {
	for ctx.Err() == nil {
		// What cannot be delivered is ordinary lost packets.
		for err := error(nil); len(ofCarried) > 0 && err == nil; {
			ofCarried, _, err = r.deliverSome(ctx, ofCarried)
		}
		opened, others := r.open(context.WithoutCancel(ctx), rest)
		if err := errors.Join(r.lock.Replay(others), flows.Forget(append(carried, opened...))); err != nil {
			return err
		}
		frames, err := r.lock.Held(relayPoll)
		if err != nil {
			return err
		}
		ofCarried, rest = r.split(frames)
		carried = nil
	}
	return r.lock.Replay(rest)
}

// open carries the connections that the SYNs among the frames begin. The rest is for the forward.
func (r *relay) open(ctx context.Context, frames []kernel.Frame) (opened []flows.Flow, rest []kernel.Frame) {
	var syns []kernel.Frame
	for _, frame := range frames {
		if frame.Opens() {
			syns = append(syns, frame)
		} else {
			rest = append(rest, frame)
		}
	}
	if len(syns) == 0 {
		return nil, rest
	}
	r.opened.Add(int64(len(syns)))
	ctx, cancel := context.WithTimeout(ctx, relayTimeout)
	defer cancel()
	listed, err := flows.TraceOpenings(kernel.Collect(syns, kernel.Frame.Tuple))
	var response *connectionsv1.OpenResponse
	if err == nil {
		response, err = r.target.Open(ctx, &connectionsv1.OpenRequest{
			Attempt: encodeAttempt(r.id), Flows: kernel.Collect(listed, encodeFlow), Frames: kernel.Collect(syns, func(f kernel.Frame) []byte { return f }),
		})
	}
	if err != nil {
		log.FromContext(ctx).Error(err, "New connections go through the old address, and end with it", "connections", len(syns))
	}
	for i, syn := range syns {
		if carried := response.GetCarried(); i < len(carried) && carried[i] {
			opened = append(opened, listed[i])
		} else {
			rest = append(rest, syn)
		}
	}
	return opened, rest
}
