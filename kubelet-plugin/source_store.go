package agent

import (
	"context"
	"io"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/orders"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// offerPatience is how long a frozen pod waits for the controller to take its checkpoint.
const offerPatience = 15 * time.Second

// sink sends to the target, and in a sequential move to this node's disk too.
func (s *source) sink() checkpoint.Sink {
	send := func(ctx context.Context, part checkpoint.Part, write func(io.Writer) error) error {
		return s.client.Send(ctx, &agentv1.Part{Kind: partKinds[part.Kind], Name: part.Name}, write)
	}
	if s.spool == nil {
		return send
	}
	return s.spool.Tee(send)
}

// store completes a sequential move's checkpoint, and seals this node's copy.
func (s *source) store(ctx context.Context) error {
	if s.spool == nil {
		return nil
	}
	flows, err := s.departure.Store()
	if err != nil {
		return err
	}
	stored := summary{Images: s.report.Images, BoundAddresses: s.setup.bound, NetworkSetup: s.setup.encoded, Connections: flows, FrozenAt: s.record.FrozenAt}
	if err := stored.send(ctx, s.sink()); err != nil {
		return err
	}
	return s.spool.Seal()
}

// offerCheckpoint tries once to learn whether the controller takes the checkpoint. To take
// the offer back it reports Undone, which the API server refuses once the controller has
// begun the next attempt. So a controller that is down leaves no pod frozen. The offer of a
// salvaged checkpoint stands, since its pod cannot run on.
func (s *source) offerCheckpoint(ctx context.Context) commit.SourceEvent {
	if s.offeredAt.IsZero() {
		s.offeredAt = time.Now()
	}
	if s.cannotCommit == nil && time.Since(s.offeredAt) > offerPatience {
		s.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNodeError, "the controller did not take the stored checkpoint within %s", offerPatience)
	}
	offer := s.report
	offer.State, offer.SentBytes, offer.Rounds = v1alpha1.SourceStored, s.client.SentBytes(), s.rounds.Load()
	if s.record.Deleted {
		offer.Problems = []v1alpha1.Problem{*s.record.Problem}
	} else if s.cannotCommit != nil {
		offer.State, offer.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*s.cannotCommit}
	}
	_ = cluster.PublishOnce(ctx, s.attempt, offer) // What counts is what is read back.

	waiting, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = s.cluster.Await(waiting, func() bool { _, known := orders.Taken(s.attempt.Latest(), s.attempt.Number); return known })
	m, err := s.attempt.Fetch(ctx)
	givenBack, known := orders.Taken(m, s.attempt.Number)
	switch {
	case err == nil && m == nil:
		// No other copy can have run while this pod exists, and one that is deleted has no use for a thaw.
		if s.podDeleted() {
			return commit.HeardTaken
		}
		givenBack = v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the PodMigration is gone")
	case !known:
		<-waiting.Done()
		return commit.NoAnswer
	case givenBack == nil:
		return commit.HeardTaken
	}
	s.record.Problem = givenBack
	return commit.HeardAborted
}

func (s *source) podDeleted() bool {
	pod := s.record.Pod
	object := s.cluster.Pod(pod.Namespace, pod.Name, pod.UID)
	return object == nil || object.DeletionTimestamp != nil
}

// vacate ends the frozen copy as soon as its pod is deleted: the pause lasts until the pod is gone.
func (s *source) vacate(ctx context.Context) error {
	if err := s.cluster.Await(ctx, s.podDeleted); err != nil {
		return err
	}
	s.closeNetwork()
	return s.endFrozenCopy(ctx)
}
