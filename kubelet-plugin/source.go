package agent

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/controller/replica"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/orders"
	"drover.dev/drover/kubelet-plugin/retry"
	"drover.dev/drover/network"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/shim/fence"
	"drover.dev/drover/transfer"
)

const (
	// verdictTimeout bounds one try at telling the target something.
	verdictTimeout = 5 * time.Second
	// verdictInterval is the wait between two such tries.
	verdictInterval = 100 * time.Millisecond
	// answerPatience is how long a frozen pod waits for the link to its target to come back.
	answerPatience = 15 * time.Second
)

// source drives commit.SourceState for one live attempt. One goroutine owns it.
type source struct {
	*agent
	attempt cluster.Attempt
	record  journal.Record
	report  v1alpha1.SourceReport
	client  *transfer.Client
	// target is as it was when the attempt began. It is nil after a restart.
	target *v1alpha1.MigrationNode
	// rounds is also read by the goroutine that shows progress.
	rounds atomic.Int32
	// lock and departure are nil before they are needed, and after a restart.
	lock      *network.Lock
	departure *connections.Departure
	setup     sentSetup
	// streams are the node's from before the pause.
	streams node.Streams
	// spool is the node's own copy of the checkpoint in a sequential move, until a restart.
	spool *checkpoint.Spool
	// offeredAt is when the controller was first offered that checkpoint.
	offeredAt time.Time
	// unansweredSince is when "go" first got no answer.
	unansweredSince time.Time
	// mayHaveDeleted means that a stock-runtime pod's deletion has been asked for, or may have been before a restart.
	mayHaveDeleted bool
	// flusher is nil before the last rounds.
	flusher *checkpoint.Flusher
	// lastRound is how long the latest pass over the pod took.
	lastRound time.Duration
	// steps is nil after a restart: if that did not help, another would not.
	steps *guard.Watchdog
	// cannotCommit makes the source ask for an abort although it is in SourceGo.
	cannotCommit *v1alpha1.Problem
}

// serveSource takes a live attempt from its preflight to its end.
func (a *agent) serveSource(ctx context.Context, attempt cluster.Attempt) {
	m := attempt.Await(ctx, func(*v1alpha1.PodMigration) bool { return true })
	if m == nil {
		return
	}
	s := &source{agent: a, attempt: attempt, report: m.Status.CurrentSource(), steps: a.watchdog}
	if s.report.State == "" {
		if s.report = a.preflight(ctx, attempt, m); s.report.State == v1alpha1.SourceRefused {
			s.decline(ctx)
			return
		}
		cluster.Publish(ctx, attempt, s.report)
	}
	if s.report.State != v1alpha1.SourceChecked {
		return
	}
	m = attempt.Await(ctx, func(m *v1alpha1.PodMigration) bool {
		return m.Status.Phase == v1alpha1.PhaseCopying || m.Status.Phase == v1alpha1.PhaseUndoing
	})
	if m == nil {
		return
	}
	s.move(ctx, m)
}

func (s *source) move(ctx context.Context, m *v1alpha1.PodMigration) {
	s.moving.RLock()
	defer s.moving.RUnlock()
	object, err := s.begin(ctx, m)
	if err != nil {
		s.report.State, s.report.CleanedUp = v1alpha1.SourceUndone, true
		s.report.Problems = []v1alpha1.Problem{*v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)}
		s.decline(ctx)
		return
	}
	event := commit.BothHeld
	if m.Status.Sequential {
		event = commit.BothStored
		s.spool, err = checkpoint.NewSpool(s.spoolDir(s.record.Attempt))
	}
	if err == nil {
		err = s.copy(ctx, m, object)
	}
	if err != nil {
		event, s.record.Problem = commit.SourceGivesUp, v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)
	}
	s.run(ctx, event)
}

// begin writes the record, before anything is done to the pod.
func (s *source) begin(ctx context.Context, m *v1alpha1.PodMigration) (*corev1.Pod, error) {
	if problem := s.objection(); problem != nil {
		return nil, problem
	}
	object, pod, engine, err := s.findSource(ctx, m)
	if err != nil {
		return nil, err
	}
	for name := range replica.Finished(object) {
		if _, ran := s.report.Images[name]; ran {
			return nil, v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "container %s has finished", name)
		}
	}
	for _, c := range pod.Containers {
		if s.report.Images[c.Name] != c.ImageID {
			return nil, v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "container %s has restarted with another image", c.Name)
		}
	}
	s.record = journal.Record{Attempt: keyOf(s.attempt), Migration: m.Name, Pod: pod, Engine: engine, Resumable: !m.Status.Sequential, Source: commit.SourceCopying}
	if s.target, err = s.publishedNode(ctx, m.Status.TargetNode); err != nil {
		return nil, err
	}
	s.record.Peer = peerOf(s.target)
	if err := s.dial(); err != nil {
		return nil, err
	}
	if err := s.journal.Put(s.record); err != nil {
		return nil, errors.Join(err, s.client.Close())
	}
	return object, nil
}

func (s *source) dial() (err error) {
	s.client, err = transfer.Dial(s.identity, s.record.Peer, &agentv1.Attempt{MigrationUid: string(s.attempt.UID), Number: s.attempt.Number})
	return err
}

func (a *agent) recoverSource(ctx context.Context, attempt cluster.Attempt, record journal.Record) {
	s := &source{agent: a, attempt: attempt, record: record, report: v1alpha1.SourceReport{Attempt: attempt.Number, Engine: record.Engine}}
	if s.repeatDecline(ctx) {
		return
	}
	event := commit.SourceRestarted
	s.mayHaveDeleted = record.Engine == v1alpha1.EngineKubelet
	if record.Source == commit.SourceCopying {
		if s.record.Problem = a.restarted(); s.copyLost() {
			event = commit.CopyLost
		}
	}
	if retry.Forever(ctx, "prepare the link to the target", s.dial) == nil {
		s.run(ctx, event)
	}
}

// copyLost is commit.CopyLost: a thaw lifts the fence first, and nothing starts behind it.
func (s *source) copyLost() bool {
	return s.record.Resumable && fence.Node.IsSet(string(s.record.Pod.UID)) && s.copyGone()
}

// copyGone reports whether every container has ended, as after a reboot.
func (s *source) copyGone() bool {
	return !slices.ContainsFunc(s.record.Pod.Checkpoint().Containers, func(c checkpoint.Container) bool { return !c.Ended() })
}

// run steps the state machine until the verdict, and then cleans up.
func (s *source) run(ctx context.Context, event commit.SourceEvent) {
	defer func() { _ = s.client.Close() }()
	for ctx.Err() == nil {
		next, actions := s.record.Source.Step(event)
		if s.record.CleanedUp {
			actions = nil
		}
		if next != s.record.Source {
			s.record.Source = next
			s.persist(ctx)
		}
		for _, action := range actions {
			switch action {
			case commit.SendGo:
				event = s.sendGo(ctx)
			case commit.OfferCheckpoint:
				event = s.offerCheckpoint(ctx)
			case commit.SendAbort:
				s.sendAbort(ctx)
			case commit.Thaw:
				_ = retry.Forever(ctx, "thaw the pod", func() error { return s.thaw(ctx) })
			case commit.Forward:
				s.forward(ctx)
			}
		}
		if next.Final() {
			s.finish(ctx)
			return
		}
	}
}

// persist writes the record. Every state but "go" would be reached again after a
// restart, so a failing disk need not keep the pod frozen. A "go" that failed may
// be on disk or not, so the target is asked to abort, and its verdict decides; unless
// there is nothing that a restart could thaw.
func (s *source) persist(ctx context.Context) {
	defer s.steps.Watch(guard.Step{Name: "journal", Limit: stepPatience})()
	err := s.journal.Put(s.record)
	if err == nil {
		return
	}
	log.FromContext(ctx).Error(err, "Failed to write the journal")
	if s.record.Source == commit.SourceGo && !s.copyLost() || s.record.Source == commit.SourceStored {
		s.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNodeError, "write the journal on %s: %v", s.config.NodeName, err)
	}
}

// sendGo tries once to learn the verdict.
func (s *source) sendGo(ctx context.Context) commit.SourceEvent {
	verdict, known := s.verdictInStatus()
	if !known {
		var err error
		if verdict, err = s.askTarget(ctx); err != nil {
			return s.noAnswer(ctx, err)
		}
	}
	if verdict.Aborted != nil {
		s.record.Problem = verdict.Aborted
		return s.afterAbort(ctx)
	}
	s.record.Problem, s.record.ResumedAt = nil, time.Now()
	return commit.HeardResumed
}

func (s *source) askTarget(ctx context.Context) (transfer.Verdict, error) {
	ctx, cancel := context.WithTimeout(ctx, verdictTimeout)
	defer cancel()
	if s.cannotCommit == nil && s.record.Engine == v1alpha1.EngineKubelet && !s.record.Deleted {
		// No shim fences this pod; only its deletion stops the kubelet from
		// restarting it. That cannot be undone, so the target must still be there.
		if verdict, decided, err := s.client.Ask(ctx); decided || err != nil {
			return verdict, err
		}
		s.mayHaveDeleted = true
		switch err := s.deletePod(ctx); {
		case apierrors.IsForbidden(err), apierrors.IsInvalid(err), apierrors.IsBadRequest(err):
			s.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime, "the old pod may not be deleted before the commit: %v", err)
		case err != nil:
			return transfer.Verdict{}, err // It may have been deleted all the same.
		default:
			s.record.Deleted = true
		}
	}
	if s.cannotCommit != nil {
		return s.client.Abort(ctx, s.cannotCommit)
	}
	return s.client.Commit(ctx)
}

func (s *source) noAnswer(ctx context.Context, cause error) commit.SourceEvent {
	if s.unansweredSince.IsZero() {
		s.unansweredSince = time.Now()
		log.FromContext(ctx).Error(cause, "The target's verdict is unknown; the pod stays frozen until it is")
	} else if time.Since(s.unansweredSince) > answerPatience {
		s.expectAbort(ctx)
	}
	committed := s.report
	if committed.State = v1alpha1.SourceCommitted; s.cannotCommit != nil {
		committed.Problems = []v1alpha1.Problem{*s.cannotCommit}
	}
	if s.report.State != committed.State || s.report.Withdrawn() != committed.Withdrawn() {
		if cluster.PublishOnce(ctx, s.attempt, committed) == nil {
			s.report = committed
		}
	}
	// With both the PodMigration and the pod gone, there is nothing left to thaw. After a
	// reboot both merely seem gone, and without its fence the old pod would start again.
	if s.attempt.Current() == nil && s.podEnded(ctx) && s.attempt.Over(ctx) {
		s.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "the pod ended while the target's verdict was unknown")
		return commit.HeardAborted
	}
	ctx, cancel := context.WithTimeout(ctx, verdictInterval)
	defer cancel()
	_ = s.cluster.Await(ctx, func() bool { _, known := s.verdictInStatus(); return known })
	return commit.NoAnswer
}

// expectAbort follows a long silence. A pod that can run on asks the target to abort, which that can
// learn without the link. One that is deleted has its checkpoint stored, before the kubelet ends it.
func (s *source) expectAbort(ctx context.Context) {
	if s.cannotCommit != nil || s.copyGone() || s.record.Deleted && s.salvaged() {
		return
	}
	if deleted, err := s.deletedForCommit(ctx); deleted || err != nil {
		s.record.Deleted = deleted
		_ = s.salvage(ctx) // After an abort it is tried again, and its failure reported.
	} else {
		s.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the agent on %s did not reach the target's with its commit in %s", s.config.NodeName, answerPatience)
	}
}

// verdictInStatus reads the target's answer from the PodMigration.
func (s *source) verdictInStatus() (verdict transfer.Verdict, known bool) {
	verdict.Aborted, known = orders.Verdict(s.attempt.Latest(), s.attempt.Number)
	return verdict, known
}

func (s *source) sendAbort(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, verdictTimeout)
	defer cancel()
	// The target also learns it from the PodMigration.
	_, _ = s.client.Abort(ctx, s.record.Problem)
}
