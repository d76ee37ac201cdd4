package source

import (
	"cmp"
	"context"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
)

// storing orders the uploads of a pod that goes to the snapshot store. Its zero value is for any other, and does nothing.
//
// A suspension uploads most before the pause and the rest inside it, and is then offered like any stored checkpoint. A
// snapshot is a move that is undone once this node's disk has all of it, and is uploaded while the pod runs on.
type storing struct {
	depot Depot
	spool Spool
	mode  v1alpha1.StoreMode
}

func storingOf(m *v1alpha1.PodMigration, peer Peer) storing {
	depot, _ := peer.(Depot)
	return storing{depot: depot, mode: m.Status.Ledger.Storing.Mode}
}

func (s storing) readBytes() int64 {
	if s.depot == nil {
		return 0
	}
	return s.depot.ReadBytes()
}

func (s storing) beforePause(ctx context.Context) error {
	if s.mode != v1alpha1.StoreSuspend {
		return nil
	}
	return s.depot.Upload(ctx, s.spool.Unchanged(), false)
}

func (s storing) inPause(ctx context.Context) error {
	if s.mode != v1alpha1.StoreSuspend {
		return nil
	}
	return s.complete(ctx, true)
}

// complete follows the spool's seal.
func (s storing) complete(ctx context.Context, inPause bool) error {
	if err := s.depot.Upload(ctx, s.spool.Unchanged(), inPause); err != nil {
		return err
	}
	return s.depot.Seal(ctx)
}

// afterThaw uploads a snapshot, and puts the outcome into the report. The record says what a restart would make of it.
func (s storing) afterThaw(ctx context.Context, b *books) {
	b.report.FrozenMilliseconds = b.frozenMilliseconds()
	b.noteCommit()
	b.host.Ended(ctx, attempt.End{Handle: b.Handle, Pod: b.record.Pod, State: string(v1alpha1.SourceUndone)}) // The pod's hook does not wait for the upload.

	ctx, giveUp := untilObjection(ctx, b.Handle, nil)
	defer giveUp(nil)
	defer context.AfterFunc(b.host.Stopping, func() { giveUp(b.host.Restarted()) })()
	stop := b.showProgress(ctx, s.depot)
	err := s.complete(ctx, false)
	stop()
	if b.report.State = v1alpha1.SourceSnapshotted; err != nil {
		b.record.Problem = v1alpha1.ProblemOf(cmp.Or(context.Cause(ctx), err), v1alpha1.ReasonNodeError)
		b.report.State, b.report.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*b.record.Problem}
	}
	log.FromContext(ctx).Info("The snapshot has ended", "state", b.report.State, "problems", b.report.Problems, "uploadedBytes", s.depot.UploadedBytes())
}
