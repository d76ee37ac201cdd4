package source

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
	"drover.dev/drover/transfer"
)

const (
	// verdictInterval is the wait between two tries at learning the verdict.
	verdictInterval = 100 * time.Millisecond
	// answerPatience is how long a frozen pod waits for the link to its target to come back.
	answerPatience = 15 * time.Second
)

// vote tells the target what the source has recorded, and learns its verdict.
type vote struct {
	*books
	pod      Pod
	peer     Peer
	salvager *salvager
	// unansweredSince is when "go" first got no answer.
	unansweredSince time.Time
}

// sendGo tries once to learn the verdict.
func (v *vote) sendGo(ctx context.Context) commit.SourceEvent {
	verdict, known := v.verdictInStatus()
	if !known {
		var err error
		if verdict, err = v.askTarget(ctx); err != nil {
			return v.noAnswer(ctx, err)
		}
	}
	if verdict.Aborted != nil {
		v.record.Problem = v1alpha1.ProblemOf(verdict.Aborted, "")
		return v.afterAbort(ctx)
	}
	v.record.Problem, v.record.ResumedAt = nil, time.Now()
	return commit.HeardResumed
}

func (v *vote) askTarget(ctx context.Context) (transfer.Verdict, error) {
	ctx, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
	defer cancel()
	if v.cannotCommit == nil && v.record.Engine.OnStockRuntime() && !v.record.Deleted {
		// No shim fences this pod; only its deletion stops the kubelet from
		// restarting it. That cannot be undone, so the target must still be there.
		if verdict, decided, err := v.peer.Ask(ctx); decided || err != nil {
			return verdict, err
		}
		switch err := v.salvager.deletePod(ctx); {
		case apierrors.IsForbidden(err), apierrors.IsInvalid(err), apierrors.IsBadRequest(err):
			v.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime, "the old pod may not be deleted before the commit: %v", err)
		case err != nil:
			return transfer.Verdict{}, err // It may have been deleted all the same.
		default:
			v.record.Deleted = true
		}
	}
	if v.cannotCommit != nil {
		return v.peer.Abort(ctx, v.cannotCommit.Classed())
	}
	return v.peer.Commit(ctx)
}

func (v *vote) noAnswer(ctx context.Context, cause error) commit.SourceEvent {
	if v.unansweredSince.IsZero() {
		v.unansweredSince = time.Now()
		log.FromContext(ctx).Error(cause, "The target's verdict is unknown; the pod stays frozen until it is")
	} else if time.Since(v.unansweredSince) > answerPatience {
		v.expectAbort(ctx)
	}
	committed := v.report
	if committed.State = v1alpha1.SourceCommitted; v.cannotCommit != nil {
		committed.Problems = []v1alpha1.Problem{*v.cannotCommit}
	}
	if v.report.State != committed.State || v.report.Withdrawn() != committed.Withdrawn() {
		if attempt.PublishOnce(ctx, v.Handle, committed) == nil {
			v.report = committed
		}
	}
	// With both the PodMigration and the pod gone, there is nothing left to thaw. After a
	// reboot both merely seem gone, and without its fence the old pod would start again.
	if v.Current() == nil && v.pod.SandboxEnded(ctx) && v.Over(ctx) {
		v.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "the pod ended while the target's verdict was unknown")
		return commit.HeardAborted
	}
	ctx, cancel := context.WithTimeout(ctx, verdictInterval)
	defer cancel()
	_ = v.Cluster.Await(ctx, func() bool { _, known := v.verdictInStatus(); return known })
	return commit.NoAnswer
}

// expectAbort follows a long silence. A pod that can run on asks the target to abort, which that can
// learn without the link. One that is deleted has its checkpoint stored, before the kubelet ends it.
func (v *vote) expectAbort(ctx context.Context) {
	if v.cannotCommit != nil || v.pod.Gone() || v.record.Deleted && v.salvager.Disk.Sealed() {
		return
	}
	if deleted, err := v.salvager.deletedForCommit(ctx); deleted || err != nil {
		v.record.Deleted = deleted
		_ = v.salvager.salvage(ctx) // After an abort it is tried again, and its failure reported.
	} else {
		v.cannotCommit = v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the agent on %s did not reach the target's with its commit in %s", v.host.Node, answerPatience)
	}
}

// afterAbort returns the event that the target's abort comes to.
func (v *vote) afterAbort(ctx context.Context) commit.SourceEvent {
	deleted, err := v.salvager.deletedForCommit(ctx)
	if err != nil {
		log.FromContext(ctx).Error(errors.Join(err, v.salvager.salvage(ctx)), "The old pod may have been deleted; it stays frozen until that is known")
		time.Sleep(time.Second)
		return commit.NoAnswer
	} else if !deleted {
		return commit.HeardAborted
	}
	if err := v.salvager.salvage(ctx); err != nil {
		v.record.Problem = v1alpha1.Problemf(v1alpha1.ReasonPodStopped,
			"the old pod was deleted for a commit that failed (%v), and its checkpoint could not be stored: %v", v.record.Problem, err)
		return commit.HeardAborted
	}
	v.record.Deleted = true
	return commit.Salvaged
}

// verdictInStatus reads the target's answer from the PodMigration.
func (v *vote) verdictInStatus() (verdict transfer.Verdict, known bool) {
	aborted, known := orders.Verdict(v.Latest(), v.Number)
	if aborted != nil {
		verdict.Aborted = aborted.Classed()
	}
	return verdict, known
}

func (v *vote) sendAbort(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
	defer cancel()
	// The target also learns it from the PodMigration.
	_, _ = v.peer.Abort(ctx, v.record.Problem.Classed())
}
