// Package source orders what a node does for a pod that leaves it live. It does no I/O of its own, so the
// simulation runs it as it is.
//
// A copier takes the pod to the point where both copies are frozen. Then a vote, or in a sequential move an offer,
// learns where the program is to run, and an ending makes it so.
package source

import (
	"cmp"
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// Source serves the attempts that take pods from one node.
type Source struct {
	Host    attempt.Host
	Machine Machine
}

// Serve takes a live attempt from its preflight to its end.
func (s Source) Serve(ctx context.Context, handle attempt.Handle) {
	m := handle.Await(ctx, func(*v1alpha1.PodMigration) bool { return true })
	if m == nil {
		return
	}
	b := &books{Handle: handle, host: s.Host, report: m.Status.CurrentSource()}
	if b.report.State == "" {
		if b.report = s.Machine.Preflight(ctx, handle, m); b.report.State == v1alpha1.SourceRefused {
			b.decline(ctx)
			return
		}
		b.publish(ctx)
	}
	if b.report.State != v1alpha1.SourceChecked {
		return
	}
	m = handle.Await(ctx, func(m *v1alpha1.PodMigration) bool {
		return m.Status.Phase == v1alpha1.PhaseCopying || m.Status.Phase == v1alpha1.PhaseStandby || m.Status.Phase == v1alpha1.PhaseUndoing
	})
	if m != nil {
		s.move(ctx, b, m)
	}
}

func (s Source) move(ctx context.Context, b *books, m *v1alpha1.PodMigration) {
	defer s.Host.Busy.Share()()
	c, err := s.begin(ctx, b, m)
	if err != nil {
		b.report.State, b.report.CleanedUp = v1alpha1.SourceUndone, true
		b.report.Problems = []v1alpha1.Problem{*v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)}
		b.decline(ctx)
		return
	}
	if m.Spec.Standby.Period() > 0 {
		defer c.pulse(ctx)()
	}
	event := commit.BothHeld
	if m.Status.Sequential {
		event = commit.BothStored
	}
	if err := c.copy(ctx, m); err != nil {
		event, b.record.Problem = commit.SourceGivesUp, v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)
	} else if c.storing.mode == v1alpha1.StoreSnapshot {
		event, b.record.Problem, b.snapshot = commit.SourceGivesUp, s.Host.Restarted(), &c.storing
	}
	s.conclude(ctx, b, c.Leaving, c.peer, &salvager{books: b, Leaving: c.Leaving, object: c.object}, event)
}

// begin writes the record, before anything is done to the pod.
func (s Source) begin(ctx context.Context, b *books, m *v1alpha1.PodMigration) (*copier, error) {
	if problem := objection(b.Handle); problem != nil {
		return nil, problem
	}
	object, pod, engine, err := s.Machine.Find(ctx, m)
	if err != nil {
		return nil, err
	}
	if problem := changedSincePreflight(object, pod, b.report.Images); problem != nil {
		return nil, problem
	}
	b.record = b.Record()
	b.record.Pod, b.record.Engine, b.record.Resumable, b.record.Source = pod, engine, !m.Status.Sequential, commit.SourceCopying
	b.record.Store = m.Status.StoreAccess
	c := &copier{books: b, Leaving: s.Machine.Leave(b.record), object: object}
	if c.target, b.record.Peer, err = b.Node(ctx, cmp.Or(m.Status.TargetNode, m.Status.SourceNode)); err != nil {
		return nil, err
	}
	if c.peer, err = s.Machine.Dial(b.record); err != nil {
		return nil, err
	}
	c.storing = storingOf(m, c.peer)
	if err := b.host.Journal.Put(b.record); err != nil {
		return nil, errors.Join(err, c.peer.Close())
	}
	return c, nil
}

func changedSincePreflight(object *corev1.Pod, pod journal.Pod, images map[string]string) *v1alpha1.Problem {
	for name := range replacement.Finished(object) {
		if _, ran := images[name]; ran {
			return v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "container %s has finished", name)
		}
	}
	for _, c := range pod.Containers {
		if images[c.Name] != c.ImageID {
			return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "container %s has restarted with another image", c.Name)
		}
	}
	return nil
}

// Recover takes an attempt from its record to its end.
func (s Source) Recover(ctx context.Context, handle attempt.Handle, record journal.Record) {
	b := &books{Handle: handle, host: s.Host, record: record, report: v1alpha1.SourceReport{Attempt: handle.Number, Engine: record.Engine}}
	b.host.Watchdog = nil
	if record.Pod.UID == "" {
		b.declineAgain(ctx)
		return
	}
	leaving, event := s.Machine.Leave(record), commit.SourceRestarted
	if record.Source == commit.SourceCopying {
		if b.record.Problem = s.Host.Restarted(); copyLost(record, leaving.Pod) {
			event = commit.CopyLost
		}
	}
	var peer Peer
	dial := func() (err error) { peer, err = s.Machine.Dial(record); return err }
	if attempt.Retry(ctx, "prepare the link to the target", dial) == nil {
		s.conclude(ctx, b, leaving, peer, &salvager{books: b, Leaving: leaving, mayHaveDeleted: record.Engine.OnStockRuntime()}, event)
	}
}

// copyLost is commit.CopyLost: a thaw lifts the fence first, and nothing starts behind it.
func copyLost(record journal.Record, pod Pod) bool {
	return record.Resumable && pod.Fenced() && pod.Gone()
}

// conclude steps the state machine until the verdict, and then cleans up.
func (s Source) conclude(ctx context.Context, b *books, leaving Leaving, peer Peer, salvager *salvager, event commit.SourceEvent) {
	defer func() { _ = peer.Close() }()
	vote := &vote{books: b, pod: leaving.Pod, peer: peer, salvager: salvager}
	offer := &offer{books: b, peer: peer}
	end := ending{books: b, Leaving: leaving, peer: peer}
	for ctx.Err() == nil {
		next, actions := b.record.Source.Step(event)
		if b.record.CleanedUp {
			actions = nil
		}
		if next != b.record.Source {
			b.record.Source = next
			persist(ctx, b, leaving.Pod)
		}
		for _, action := range actions {
			switch action {
			case commit.SendGo:
				event = vote.sendGo(ctx)
			case commit.OfferCheckpoint:
				event = offer.make(ctx)
			case commit.SendAbort:
				vote.sendAbort(ctx)
			case commit.Thaw:
				_ = attempt.Retry(ctx, "thaw the pod", func() error { return end.thaw(ctx) })
			case commit.Forward:
				end.forward(ctx)
			}
		}
		if next.Final() {
			end.finish(ctx)
			return
		}
	}
}

// persist writes the record. Every state but "go" would be reached again after a
// restart, so a failing disk need not keep the pod frozen. A "go" that failed may
// be on disk or not, so the target is asked to abort, and its verdict decides; unless
// there is nothing that a restart could thaw.
func persist(ctx context.Context, b *books, pod Pod) {
	err := b.write(ctx)
	if err != nil && (b.record.Source == commit.SourceGo && !copyLost(b.record, pod) || b.record.Source == commit.SourceStored) {
		b.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNodeError, "write the journal on %s: %v", b.host.Node, err)
	}
}
