package source

import (
	"cmp"
	"context"
	"errors"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
)

// ending carries out the verdict, reports it, and removes what the attempt has left.
type ending struct {
	*books
	Leaving
	peer Peer
}

// thaw lets the pod run on as if nothing had happened.
func (e ending) thaw(ctx context.Context) error {
	defer e.watch("thaw")()
	// A fence that outlasts a reboot says that the pod has not run since its dump.
	unfenced := e.Pod.Unfence()
	err := errors.Join(e.Network.Unlock(), e.Pod.Thaw(ctx))
	if err != nil || e.record.Engine != v1alpha1.EngineCRIU {
		return err
	}
	return errors.Join(unfenced, e.Pod.Release(ctx))
}

// forward is tried once: the pod has moved whether or not it works.
func (e ending) forward(ctx context.Context) {
	var report *v1alpha1.ConnectionReport
	var err error
	if e.record.Source == commit.SourceReleased {
		err = e.Network.Abandon(e.record.ForwardTo)
	} else {
		report, err = e.Network.Forward(ctx, e.record.ForwardTo)
	}
	if e.record.Connections = cmp.Or(report, e.record.Connections); err != nil {
		log.FromContext(ctx).Error(err, "Failed to forward the old address")
	}
}

func (e ending) finish(ctx context.Context) {
	if ctx.Err() != nil {
		return
	}
	if e.snapshot != nil {
		e.record.ResumedAt = time.Now()
		e.Network.Close()
		_ = e.Network.Undivert() // The pod answers its own probes during the upload. The clean-up insists.
		e.snapshot.afterThaw(ctx, e.books)
		e.report = e.withTraffic(e.report, e.peer)
	} else {
		e.announce(ctx)
	}
	if attempt.Retry(ctx, "clean up", func() error { return e.cleanUp(ctx) }) == nil {
		e.report.CleanedUp = true
		e.publish(ctx)
	}
}

func (e ending) announce(ctx context.Context) {
	e.report = e.withTraffic(e.report, e.peer)
	switch e.record.Source {
	case commit.SourceReleased:
		log.FromContext(ctx).Info("The checkpoint was taken, and the old pod ends")
	case commit.SourceMoved:
		e.report.State, e.report.Problems, e.report.Connections = v1alpha1.SourceMoved, nil, e.record.Connections
		e.report.FrozenMilliseconds = e.frozenMilliseconds()
		e.noteCommit()
		log.FromContext(ctx).Info("The pod has moved", "frozenMilliseconds", e.report.FrozenMilliseconds, "sentBytes", e.report.SentBytes)
		attempt.YieldToResumedPod(ctx)
		e.publish(ctx)
	default:
		e.noteEndedContainer()
		e.report.State, e.report.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*e.record.Problem}
		log.FromContext(ctx).Info("The attempt was undone", "reason", e.record.Problem.Reason, "message", e.record.Problem.Message)
	}
	if !e.record.CleanedUp {
		e.host.Ended(ctx, attempt.End{Handle: e.Handle, Pod: e.record.Pod, State: string(e.report.State), Problem: e.record.Problem, SentBytes: e.report.SentBytes})
	}
}

// noteEndedContainer keeps an undo from passing for harmless when there was nothing
// left to thaw, as after a reboot. A retry would move a program that started afresh.
func (e ending) noteEndedContainer() {
	cause := e.record.Problem
	if !e.record.CleanedUp && cause.Reason != v1alpha1.ReasonPodStopped && cause.Reason != v1alpha1.ReasonTargetLost && cause.Reason != v1alpha1.ReasonContainerFinished && e.Pod.MissingContainer() != "" {
		e.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "a container ended during the move, which was given up: %v", cause)
	}
}

func (e ending) cleanUp(ctx context.Context) error {
	if !e.record.CleanedUp {
		if err := e.removeTraces(ctx); err != nil {
			return err
		}
	}
	e.record.CleanedUp = true
	return e.host.Journal.Put(e.record)
}

func (e ending) removeTraces(ctx context.Context) error {
	if err := e.Disk.RemoveArchives(); err != nil {
		return err
	}
	old := retirement{e.books, e.Pod, e.Network}
	if e.record.Source == commit.SourceReleased {
		if err := errors.Join(old.vacate(ctx), e.AwaitCheckpointUnneeded(ctx)); err != nil {
			return err
		}
	}
	if err := e.Disk.Remove(); err != nil {
		return err
	}
	if e.record.Source == commit.SourceMoved {
		return old.retire(ctx)
	}
	e.Network.Close()
	return errors.Join(e.Network.Undivert(), e.Network.Unlock())
}
