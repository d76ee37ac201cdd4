package target

import (
	"context"
	"errors"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/transfer"
)

// decision drives commit.TargetState for one attempt. Events come from the attempt's own goroutine, the
// PodMigration and the source.
type decision struct {
	attempt.Handle
	Arriving
	// host has no watchdog after a restart.
	host     attempt.Host
	lifetime context.Context
	// undecided ends with the verdict.
	undecided context.Context
	decided   context.CancelFunc

	// turn makes each step, with its actions, atomic.
	turn   attempt.Lock
	record journal.Record
	// kept means that "go" was late, and that the journal may say TargetHeld.
	kept bool
}

// step feeds the state machine. cause is recorded if the event aborts the attempt.
func (d *decision) step(event commit.TargetEvent, cause *v1alpha1.Problem) {
	defer d.turn.Take()()
	ctx := d.lifetime
	next, actions := d.record.Target.Step(event)
	if next != d.record.Target {
		record := d.record
		if record.Target = next; next == commit.TargetAborted {
			record.Problem = cause
		}
		if next.Final() && !d.recordVerdict(record) {
			return
		}
		d.record = record
	}
	for _, action := range actions {
		switch action {
		case commit.Resume:
			_ = attempt.Retry(ctx, "resume the pod", func() error { return d.resume(ctx) })
		case commit.Discard:
			// A frozen source may be waiting for the verdict. The clean-up insists.
			brief, cancel := context.WithTimeout(ctx, attempt.CallTimeout)
			_ = d.Containers.Discard(brief, d.record.Pod)
			cancel()
		}
	}
	if next.Final() {
		d.decided()
	}
}

// recordVerdict is called with d.turn taken. It reports whether a restart would come to the same one.
func (d *decision) recordVerdict(record journal.Record) bool {
	defer d.host.Watchdog.Watch(guard.Step{Name: "journal", Limit: attempt.StepPatience})()
	put := func() error { return d.host.Journal.Put(record) }
	if d.kept || record.Target != commit.TargetAborted {
		return attempt.Retry(d.lifetime, "write the journal", put) == nil
	}
	if err := put(); err != nil {
		log.FromContext(d.lifetime).Error(err, "Failed to write the journal")
	}
	return true
}

// resume unlocks first, since a running program would see its datagrams refused.
func (d *decision) resume(ctx context.Context) error {
	defer d.host.Watchdog.Watch(guard.Step{Name: "resume", Limit: attempt.StepPatience})()
	return errors.Join(d.Network.Open(ctx, d.record.Pod), d.Containers.Resume(ctx, d.record.Pod))
}

// update changes the record durably, unless the attempt has been decided.
func (d *decision) update(change func(*journal.Record)) error {
	defer d.turn.Take()()
	if d.record.Target.Final() {
		return errors.New("the attempt is decided")
	}
	change(&d.record)
	return d.host.Journal.Put(d.record)
}

func (d *decision) snapshot() journal.Record {
	defer d.turn.Take()()
	return d.record
}

func (d *decision) verdict() (transfer.Verdict, error) {
	record := d.snapshot()
	switch record.Target {
	case commit.TargetResumed:
		return transfer.Verdict{}, nil
	case commit.TargetAborted:
		return transfer.Verdict{Aborted: record.Problem.Classed()}, nil
	}
	return transfer.Verdict{}, errors.New("there is no verdict yet")
}

// problem is why the attempt has been aborted, if it has.
func (d *decision) problem() error {
	if problem := d.snapshot().Problem; problem != nil {
		return problem
	}
	return nil
}

// report publishes a state that has no particulars.
func (d *decision) report(ctx context.Context, state v1alpha1.TargetState) {
	attempt.Publish(ctx, d.Handle, v1alpha1.TargetReport{Attempt: d.Number, State: state})
}
