package source

import (
	"context"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/guard"
)

const progressInterval = 250 * time.Millisecond

// books are what an attempt has recorded and reported. One goroutine owns them.
type books struct {
	attempt.Handle
	// host has no watchdog after a restart: if that did not help, another would not.
	host attempt.Host

	record journal.Record
	report v1alpha1.SourceReport
	// rounds is also read by the goroutine that shows progress.
	rounds atomic.Int32
	// cannotCommit makes the source ask for an abort, or take its offer back, although it has recorded otherwise.
	cannotCommit *v1alpha1.Problem
	// sentBefore went to a standby before its move began.
	sentBefore int64
	// backlogSince is how much had been sent when a standby last took a checkpoint. It applies the rest inside the pause.
	backlogSince *int64
	// snapshot is set once one is whole on this node's disk.
	snapshot *storing
}

// watch bounds a step whose work does not grow with the pod.
func (b *books) watch(step string) (done func()) {
	return b.host.Watchdog.Watch(guard.Step{Name: step, Limit: attempt.StepPatience})
}

// write logs its failure too.
func (b *books) write(ctx context.Context) error {
	defer b.watch("journal")()
	err := b.host.Journal.Put(b.record)
	if err != nil {
		log.FromContext(ctx).Error(err, "Failed to write the journal")
	}
	return err
}

func (b *books) publish(ctx context.Context) { attempt.Publish(ctx, b.Handle, b.report) }

// withTraffic adds to a report what has gone over the link.
func (b *books) withTraffic(report v1alpha1.SourceReport, peer Peer) v1alpha1.SourceReport {
	report.SentBytes, report.Rounds, report.Resumptions = peer.SentBytes()-b.sentBefore, b.rounds.Load(), peer.Resumptions()
	if depot, stores := peer.(Depot); stores {
		report.UploadedBytes = depot.UploadedBytes()
	}
	return report
}

// showProgress publishes the bytes sent until stop is called. It is silent in the
// pause, which the API server's work would lengthen on a small cluster.
func (b *books) showProgress(ctx context.Context, peer Peer) (stop func()) {
	report := b.report
	return attempt.Every(ctx, progressInterval, func(ctx context.Context) {
		_ = attempt.PublishOnce(ctx, b.Handle, b.withTraffic(report, peer))
	})
}

// frozenMilliseconds is 0 if a reboot has lost the pause's beginning.
func (b *books) frozenMilliseconds() int64 {
	if b.record.FrozenAt.IsZero() {
		return 0
	}
	return max(b.record.ResumedAt.Sub(b.record.FrozenAt).Round(time.Millisecond).Milliseconds(), 1)
}

// podDeleted goes by the cache.
func (b *books) podDeleted() bool {
	object := b.Cached(b.record.Pod)
	return object == nil || object.DeletionTimestamp != nil
}

// decline publishes a final report on an attempt that never touched the pod. The
// controller takes it to mean that the replacement can go, so it is recorded first:
// a restarted agent that did not see the report yet would begin after all.
func (b *books) decline(ctx context.Context) {
	b.record = b.Record()
	b.record.Source, b.record.Problem, b.record.CleanedUp = commit.SourceUndone, &b.report.Problems[0], true
	_ = b.write(ctx) // Without a record, nothing has been done either.
	b.publish(ctx)
}

// declineAgain repeats that report after a restart, if need be.
func (b *books) declineAgain(ctx context.Context) {
	m := b.Await(ctx, func(*v1alpha1.PodMigration) bool { return true })
	if m != nil && !m.Status.CurrentSource().CleanedUp {
		b.report.State, b.report.CleanedUp, b.report.Problems = v1alpha1.SourceUndone, true, []v1alpha1.Problem{*b.record.Problem}
		b.publish(ctx)
	}
}

// noteStep adds a part of the pause to the report.
func (b *books) noteStep(name string, took time.Duration) {
	b.report.Pause.Steps = append(b.report.Pause.Steps, v1alpha1.PauseStep{Name: name, Microseconds: took.Microseconds()})
}

// noteCommit gives the rest of a pause that has ended to the commit.
func (b *books) noteCommit() {
	rest := b.record.ResumedAt.Sub(b.record.FrozenAt)
	for _, step := range b.report.Pause.Steps {
		rest -= time.Duration(step.Microseconds) * time.Microsecond
	}
	if len(b.report.Pause.Steps) > 0 { // A restart forgets them.
		b.noteStep("commit", max(rest, 0))
	}
}
