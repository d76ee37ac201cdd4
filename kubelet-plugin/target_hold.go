package agent

import (
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/orders"
)

// goPatience is how long after the restore "go" counts as late. An ordinary pause
// is over by then, and has paid for no further write to the journal or the API server.
const goPatience = 2 * time.Second

// followOrders takes in each new order of the PodMigration, until the verdict.
func (t *target) followOrders() {
	// No order is a restart.
	for last := commit.TargetRestarted; t.undecided.Err() == nil; {
		var cause *v1alpha1.Problem
		err := t.cluster.Await(t.undecided, func() bool {
			event, problem, ordered := orders.ForTarget(t.attempt.Latest(), t.attempt.Number)
			if ordered = ordered && event != last; ordered {
				last, cause = event, problem
			}
			return ordered
		})
		switch {
		case err != nil:
		case last == commit.HeardGo:
			_, _ = t.Commit(t.undecided)
		default:
			t.step(last, cause)
		}
	}
}

// keep looks after a copy whose "go" is late, since it may be the only one. It
// outlasts this agent, and is given up without an order only once the attempt is over.
func (t *target) keep() {
	if t.snapshot().FrozenAt.IsZero() { // Otherwise there is a stored checkpoint.
		if err := t.update(func(*journal.Record) { t.kept = true }); err != nil && t.undecided.Err() == nil {
			log.FromContext(t.lifetime).Error(err, "Failed to record that the copy is held")
		}
		cluster.Publish(t.undecided, t.attempt, v1alpha1.TargetReport{Attempt: t.attempt.Number, State: v1alpha1.TargetHeld})
	}
	if t.attempt.AwaitOver(t.undecided) == nil {
		t.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the controller gave the attempt up"))
	}
}

// measure follows the resume at once, unless the agent restarted in between. It returns
// nothing if a source said "go" in time, since that measures for itself.
func (t *target) measure(record journal.Record) (frozenMilliseconds int64, connections *v1alpha1.ConnectionReport) {
	since := record.FrozenAt
	if t.kept {
		since = t.arrivedAt
	}
	if since.IsZero() || t.arrival == nil {
		return 0, nil
	}
	return max(time.Since(since).Milliseconds(), 1), t.arrival.Report()
}
