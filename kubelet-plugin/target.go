package agent

import (
	"context"
	"errors"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/retry"
	"drover.dev/drover/network"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/transfer"
)

// target drives commit.TargetState for one live attempt. Events come from its
// own goroutine, the shim and the source.
type target struct {
	*agent
	// loadTime belongs to finish.
	loadTime time.Duration
	attempt  cluster.Attempt
	// lifetime is the agent's: a step outlasts the call that caused it.
	lifetime context.Context
	// undecided ends with the verdict.
	undecided context.Context
	decided   context.CancelFunc

	// asked is closed when the shim has asked for its plan, and shielded when
	// the pod's containers may be reported started.
	asked, shielded chan struct{}
	ask             func()

	// mu makes each step, with its actions, atomic.
	mu     sync.Mutex
	record journal.Record
	lock   *network.Lock
	// arrival is nil until the replacement is parked, and after a restart.
	arrival *connections.Arrival

	// arrivedAt is when all of the pod's state had. It is zero after a restart.
	arrivedAt time.Time
	// kept means that "go" was late, and that the journal may say TargetHeld.
	kept bool

	setup receivedSetup
	// recovered means that the attempt is from before a restart.
	recovered bool
	// steps is nil then.
	steps *guard.Watchdog

	// receiving is held shared by each stream, and exclusively to restore from
	// staging or to replace it. It comes before mu.
	receiving sync.RWMutex
	staging   *checkpoint.Staging
	// spool takes the place of staging in the attempt that stores a sequential move's checkpoint.
	spool *checkpoint.Spool
	share *budget.Share
}

func (a *agent) newTarget(ctx context.Context, attempt cluster.Attempt, record journal.Record) *target {
	t := &target{agent: a, attempt: attempt, lifetime: ctx, record: record, asked: make(chan struct{}), shielded: make(chan struct{})}
	t.undecided, t.decided = context.WithCancel(ctx)
	t.ask = sync.OnceFunc(func() { close(t.asked) })
	return t
}

// serveTarget takes a live attempt from the replacement's sandbox to its end.
func (a *agent) serveTarget(ctx context.Context, attempt cluster.Attempt) {
	m := attempt.Await(ctx, func(*v1alpha1.PodMigration) bool { return true })
	// A report without a record means that the journal was lost. Saying "aborted"
	// now could be a lie, and start a second copy.
	if m == nil || m.Status.CurrentTarget().State != "" {
		return
	}
	t := a.newTarget(ctx, attempt, journal.Record{
		Attempt: keyOf(attempt), Migration: m.Name, Target: commit.TargetWaiting,
		Pod: journal.Pod{Namespace: m.Namespace, Name: m.Status.TargetPod, UID: m.Status.TargetPodUID},
	})
	a.moving.RLock()
	defer a.moving.RUnlock()
	t.steps = a.watchdog
	go t.followOrders()
	// Once all state has arrived, the source's word is a moment away.
	defer context.AfterFunc(a.stopping, func() { t.step(commit.CalledOff, a.restarted()) })()
	serve := t.awaitSource
	if m.Status.Checkpoint != nil {
		serve = t.restoreStored
	}
	if err := serve(t.undecided, m); err != nil {
		t.step(commit.TargetGivesUp, v1alpha1.ProblemOf(budget.NameFullDisk(a.config.NodeName, err), v1alpha1.ReasonNodeError))
	}
	t.finish(ctx)
	t.closeArrival(ctx)
}

func (a *agent) recoverTarget(ctx context.Context, attempt cluster.Attempt, record journal.Record) {
	t := a.newTarget(ctx, attempt, record)
	if t.recovered, t.kept = true, record.Target == commit.TargetHeld; record.CleanedUp {
		t.decided()
	} else {
		t.step(commit.TargetRestarted, a.restarted())
	}
	a.targets.add(t, record)
	if _, decided := t.Ask(); !decided && record.Target == commit.TargetHeld {
		go t.followOrders()
		go t.keep()
	}
	t.finish(ctx)
}

// step feeds the state machine. cause is recorded if the event aborts the attempt.
func (t *target) step(event commit.TargetEvent, cause *v1alpha1.Problem) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ctx := t.lifetime
	next, actions := t.record.Target.Step(event)
	if next != t.record.Target {
		record := t.record
		if record.Target = next; next == commit.TargetAborted {
			record.Problem = cause
		}
		switch next {
		case commit.TargetResumed, commit.TargetStored:
			done := t.steps.Watch(guard.Step{Name: "journal", Limit: stepPatience})
			err := retry.Forever(ctx, "write the journal", func() error { return t.journal.Put(record) })
			if done(); err != nil {
				return
			}
		case commit.TargetAborted:
			if !t.recordAbort(record) {
				return
			}
		}
		t.record = record
	}
	for _, action := range actions {
		switch action {
		case commit.Resume:
			_ = retry.Forever(ctx, "resume the pod", func() error { return t.resume(ctx) })
		case commit.Discard:
			// A frozen source may be waiting for the verdict. The clean-up insists.
			brief, cancel := context.WithTimeout(ctx, verdictTimeout)
			_ = tellShim(brief, t.record.Pod, shimv1.PodService.Discard)
			cancel()
		}
	}
	if next.Final() {
		t.decided()
	}
}

// recordAbort is called with t.mu held. It reports whether a restart would abort too.
func (t *target) recordAbort(record journal.Record) bool {
	defer t.steps.Watch(guard.Step{Name: "journal", Limit: stepPatience})()
	put := func() error { return t.journal.Put(record) }
	if t.kept {
		return retry.Forever(t.lifetime, "write the journal", put) == nil
	}
	if err := put(); err != nil {
		log.FromContext(t.lifetime).Error(err, "Failed to write the journal")
	}
	return true
}

// resume unlocks first, since a running program would see its datagrams refused.
func (t *target) resume(ctx context.Context) error {
	defer t.steps.Watch(guard.Step{Name: "resume", Limit: stepPatience})()
	t.switchConnections(ctx)
	unlock := func() error { return network.RemoveLock(t.record.Pod.Network()) }
	if t.lock != nil {
		unlock = t.lock.Release
	}
	return errors.Join(unlock(), tellShim(ctx, t.record.Pod, shimv1.PodService.Resume))
}

func (t *target) snapshot() journal.Record {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.record
}

func (t *target) verdict() (transfer.Verdict, error) {
	record := t.snapshot()
	switch record.Target {
	case commit.TargetResumed:
		return transfer.Verdict{}, nil
	case commit.TargetAborted:
		return transfer.Verdict{Aborted: record.Problem}, nil
	}
	return transfer.Verdict{}, errors.New("there is no verdict yet")
}

// finish waits for the verdict, reports it, and removes what the attempt left.
func (t *target) finish(ctx context.Context) {
	if <-t.undecided.Done(); ctx.Err() != nil {
		return
	}
	record := t.snapshot()
	report := v1alpha1.TargetReport{Attempt: t.attempt.Number, State: v1alpha1.TargetResumed, Problem: record.Problem}
	switch record.Target {
	case commit.TargetAborted:
		report.State = v1alpha1.TargetAborted
	case commit.TargetStored:
		report.State = v1alpha1.TargetStored
	default:
		report.FrozenMilliseconds, report.Connections = t.measure(record)
	}
	log.FromContext(ctx).Info("The attempt is decided", "state", report.State, "problem", report.Problem)
	if !record.CleanedUp {
		t.noteEnd(ctx, t.attempt, string(report.State), record.Problem)
	}

	var publishing sync.WaitGroup
	publishing.Go(func() {
		if record.Target == commit.TargetResumed {
			yieldToResumedPod(ctx)
		}
		cluster.Publish(ctx, t.attempt, report)
	})
	err := retry.Forever(ctx, "clean up", func() error { return t.cleanUp(ctx, &record) })
	if publishing.Wait(); err == nil {
		report.Problem, report.CleanedUp, report.LoadMilliseconds = record.Problem, true, t.loadTime.Milliseconds()
		cluster.Publish(ctx, t.attempt, report)
	}
}

func (t *target) cleanUp(ctx context.Context, record *journal.Record) error {
	if !record.CleanedUp {
		if err := t.removeTraces(ctx, record); err != nil {
			return err
		}
		if record.Target == commit.TargetResumed {
			record.Problem = t.awaitProbation(ctx, record.Pod, record.Problem)
		}
	}
	record.CleanedUp = true
	return t.journal.Put(*record)
}

// removeTraces also notes in the record if the resumed pod lost a container.
func (t *target) removeTraces(ctx context.Context, record *journal.Record) error {
	var errs []error
	if record.Target == commit.TargetAborted {
		if err := tellShim(ctx, record.Pod, shimv1.PodService.Discard); err != nil {
			return err
		}
	}
	if record.Target == commit.TargetStored {
		// The lock would keep the placeholder's namespace alive.
		if t.lock != nil {
			_ = t.lock.Close()
		}
		if err := awaitCheckpointUnneeded(ctx, t.attempt); err != nil {
			return err
		}
	}
	if record.Pod.NetNS != "" {
		errs = append(errs, t.responder.Undivert(record.Pod.Network()))
	}
	// Loading memory is more urgent than the rest, and competes with it.
	if record.Target == commit.TargetResumed {
		began := time.Now()
		lost, err := awaitLoaded(ctx, record.Pod)
		t.loadTime += time.Since(began)
		record.Problem, errs = lost, append(errs, err)
	}

	t.receiving.Lock()
	defer t.receiving.Unlock()
	defer t.share.Release()
	if t.staging != nil {
		errs, t.staging = append(errs, t.staging.Close()), nil
	}
	if t.lock != nil {
		errs, t.lock = append(errs, t.lock.Close()), nil
	}
	// A discarded copy keeps its lock, which goes with its namespace. Its sockets are
	// closing, and would end the connections that the source still has.
	if record.Pod.NetNS != "" && record.Target == commit.TargetResumed {
		errs = append(errs, network.RemoveLock(record.Pod.Network()))
	}
	return errors.Join(append(errs, checkpoint.RemoveWorkDir(t.stagingDir(record.Attempt)))...)
}
