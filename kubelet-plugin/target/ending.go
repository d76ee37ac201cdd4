package target

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// ending reports the verdict, and removes what the attempt has left.
type ending struct {
	*decision
	intake   *intake
	loadTime time.Duration
	provenAt time.Time
	// spared means that the pod's page files may have been kept.
	spared bool
}

// finish waits for the verdict first.
func (e *ending) finish(ctx context.Context) {
	if <-e.undecided.Done(); ctx.Err() != nil {
		return
	}
	record := e.snapshot()
	// A verdict has the same name in the journal and in the report.
	report := v1alpha1.TargetReport{Attempt: e.Number, State: v1alpha1.TargetState(record.Target), Problem: record.Problem, Failover: record.Failover}
	if record.Target == commit.TargetResumed {
		report.FrozenMilliseconds, report.Connections = e.measure(record)
	}
	log.FromContext(ctx).Info("The attempt is decided", "state", report.State, "problem", report.Problem)
	if !record.CleanedUp {
		e.host.Ended(ctx, attempt.End{Handle: e.Handle, Pod: record.Pod, State: string(report.State), Problem: record.Problem})
	}

	defer e.Staging.Free()
	var publishing sync.WaitGroup
	publishing.Go(func() {
		if record.Target == commit.TargetResumed {
			attempt.YieldToResumedPod(ctx)
		}
		attempt.Publish(ctx, e.Handle, report)
	})
	err := attempt.Retry(ctx, "clean up", func() error { return e.cleanUp(ctx, &record) })
	if publishing.Wait(); err == nil {
		report.Problem, report.CleanedUp, report.LoadMilliseconds = record.Problem, true, e.loadTime.Milliseconds()
		attempt.Publish(ctx, e.Handle, report)
	}
}

// measure follows the resume at once, unless the agent restarted in between. It returns
// nothing if a source said "go" in time, since that measures for itself.
func (e *ending) measure(record journal.Record) (frozenMilliseconds int64, connections *v1alpha1.ConnectionReport) {
	since := record.FrozenAt
	if e.kept {
		since = e.intake.arrivedAt
	}
	if since.IsZero() {
		return 0, nil
	}
	connections, known := e.Network.Report()
	if !known {
		return 0, nil
	}
	return max(time.Since(since).Milliseconds(), 1), connections
}

func (e *ending) cleanUp(ctx context.Context, record *journal.Record) error {
	if !record.CleanedUp {
		if err := e.removeTraces(ctx, record); err != nil {
			return err
		}
		if record.Target == commit.TargetResumed {
			record.Problem = e.awaitProbation(ctx, record.Pod, record.Problem)
		}
	}
	record.CleanedUp = true
	return e.host.Journal.Put(*record)
}

// removeTraces also notes in the record if the resumed pod lost a container.
func (e *ending) removeTraces(ctx context.Context, record *journal.Record) error {
	if record.Target == commit.TargetAborted {
		if err := e.Containers.Discard(ctx, record.Pod); err != nil {
			return err
		}
	}
	if record.Target == commit.TargetStored {
		_ = e.Network.ForgetLock() // It would keep the placeholder's namespace alive.
		if err := e.AwaitCheckpointUnneeded(ctx); err != nil {
			return err
		}
	}
	var errs []error
	if record.Pod.NetNS != "" {
		errs = append(errs, e.Network.Undivert(record.Pod))
	}
	// Loading memory is more urgent than the rest, and competes with it.
	if record.Target == commit.TargetResumed {
		began, stopPreloading := time.Now(), e.intake.standby.preloadRest()
		lost, err := e.Containers.AwaitLoaded(ctx, record.Pod)
		stopPreloading()
		e.loadTime += time.Since(began)
		e.provenAt = time.Now().Add(max(probation-e.loadTime, probationOnceLoaded))
		record.Problem, errs = lost, append(errs, err)
	}
	e.intake.close()
	// The second move writes to them, so nothing may be loading any more.
	if m := e.Current(); m != nil && m.Status.ViaInterim() && record.Target == commit.TargetResumed && record.Problem == nil && errors.Join(errs...) == nil {
		e.spared = true
		if err := e.Staging.KeepSpare(); err != nil {
			log.FromContext(ctx).Error(err, "Failed to keep the page files of the interim pod, which will be copied whole")
		}
	}
	errs = append(errs, e.Network.ForgetLock())
	// A discarded copy keeps its lock, which goes with its namespace. Its sockets are
	// closing, and would end the connections that the source still has.
	if record.Pod.NetNS != "" && record.Target == commit.TargetResumed {
		errs = append(errs, e.Network.RemoveLock(record.Pod))
	}
	if errs = append(errs, e.Staging.Remove()); record.Target != commit.TargetResumed {
		e.Staging.Free() // The next attempt may need the space.
	}
	return errors.Join(errs...)
}

// sparePatience is how long page files hold their space for a second move that does not begin.
const sparePatience = time.Minute

// dropSpare first waits for as long as the move that gives the pod its name may use it.
func (e *ending) dropSpare(ctx context.Context) {
	waiting, giveUp := context.WithTimeout(ctx, sparePatience)
	defer giveUp()
	defer context.AfterFunc(e.host.Stopping, giveUp)()
	e.Await(waiting, func(m *v1alpha1.PodMigration) bool { return m.Status.LacksName() })
	if err := e.Staging.DropSpare(); err != nil {
		log.FromContext(ctx).Error(err, "Failed to remove the page files of the interim pod; the agent's next start will")
	}
}

const (
	// probation is how long a pod runs before the target says that it has arrived. It runs while its memory loads, too.
	probation = time.Second
	// probationOnceLoaded is for what the last pages can bring on, such as an OOM kill.
	probationOnceLoaded = 250 * time.Millisecond
)

// awaitProbation adds to what was lost while memory loaded how each container has failed by then.
// The kubelet may report that only after the migration has ended.
func (e *ending) awaitProbation(ctx context.Context, pod journal.Pod, lost *v1alpha1.Problem) *v1alpha1.Problem {
	select {
	case <-time.After(time.Until(e.provenAt)):
	case <-ctx.Done():
	}
	if object := e.Cached(pod); object != nil && object.DeletionTimestamp != nil {
		return lost
	}
	ends := e.Containers.Failures(ctx, pod)
	if ends == nil {
		return lost
	}
	if lost != nil {
		ends = append(ends, lost.Message)
	}
	return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "right after the pod resumed on %s, %s", e.host.Node, strings.Join(ends, "; "))
}
