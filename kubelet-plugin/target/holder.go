package target

import (
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/errclass"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
	"drover.dev/drover/transfer"
)

// goPatience is how long after the restore "go" counts as late. An ordinary pause
// is over by then, and has paid for no further write to the journal or the API server.
const goPatience = 2 * time.Second

// holder takes in the words of the source and the controller, and looks after a restored copy meanwhile.
type holder struct {
	*decision
	standby *standby
	// recovered means that the attempt is from before a restart.
	recovered bool
}

// followOrders takes in each new order of the PodMigration, until the verdict.
func (h *holder) followOrders() {
	// No order is a restart.
	for last := commit.TargetRestarted; h.undecided.Err() == nil; {
		var cause *v1alpha1.Problem
		err := h.Cluster.Await(h.undecided, func() bool {
			event, problem, ordered := orders.ForTarget(h.Latest(), h.Number)
			if ordered = ordered && event != last; ordered {
				last, cause = event, problem
			}
			return ordered
		})
		switch {
		case err != nil:
		case last == commit.HeardGo:
			if !h.standby.sourceLives() {
				_, _ = h.Commit(h.undecided)
			}
			// A standby can get this order before it can obey, and then reads its orders anew.
			if h.standby.periodic && h.undecided.Err() == nil {
				time.Sleep(sourceSilence / 10)
				last = commit.TargetRestarted
			}
		default:
			h.step(last, cause)
		}
	}
}

// keep looks after a copy whose "go" is late, since it may be the only one. It
// outlasts this agent, and is given up without an order only once the attempt is over.
func (h *holder) keep() {
	if h.snapshot().FrozenAt.IsZero() { // Otherwise there is a stored checkpoint.
		if err := h.update(func(*journal.Record) { h.kept = true }); err != nil && h.undecided.Err() == nil {
			log.FromContext(h.lifetime).Error(err, "Failed to record that the copy is held")
		}
		h.report(h.undecided, v1alpha1.TargetHeld)
	}
	if h.AwaitOver(h.undecided) == nil {
		h.step(commit.TargetGivesUp, orders.GivenUp())
	}
}

func (h *holder) Ask() (transfer.Verdict, bool) {
	if h.snapshot().Target == commit.TargetHeld && h.copyLost() {
		h.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the replacement was stopped just before the commit"))
	}
	verdict, err := h.verdict()
	return verdict, err == nil
}

func (h *holder) Commit(context.Context) (transfer.Verdict, error) {
	h.standby.failOver()
	if verdict, decided := h.Ask(); decided {
		return verdict, nil
	}
	h.step(commit.HeardGo, v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the source committed before the restore"))
	return h.verdict()
}

func (h *holder) Abort(_ context.Context, cause *errclass.Error) (transfer.Verdict, error) {
	h.step(commit.TargetGivesUp, v1alpha1.ProblemOf(cause, ""))
	return h.verdict()
}

// copyLost is the last look before the only other copy is given up.
func (h *holder) copyLost() bool {
	pod := h.snapshot().Pod
	// After a restart the cache may still be empty.
	object := h.Cached(pod)
	return object == nil && !h.recovered || object != nil && object.DeletionTimestamp != nil || !h.Containers.Frozen(pod)
}
