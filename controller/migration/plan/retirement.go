package plan

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
)

// retirement lets a live move succeed as soon as its replacement has taken over, and sees the old pod out
// afterwards. That pod is frozen, and only forwards what the nodes' proxies still send it.
type retirement struct {
	*steps.Move
	arrival steps.Arrival
	outcome steps.Outcome
}

// mayBegin reports whether both agents have said that all went well. Any other outcome waits for the old pod's end.
func (r retirement) mayBegin() bool {
	return r.Live() && !r.Status.Sequential && r.Ledger.Cause == nil && !observed.Deleted(r.Replacement) &&
		r.Status.CurrentSource().State == v1alpha1.SourceMoved && !r.arrival.Unconfirmed() && r.arrival.Loss() == nil
}

func (r retirement) begin() {
	if r.AwaitsRestore() {
		r.Action = action.TidyReplacement
		return
	}
	r.outcome.SaySuccess()
	r.Status.Phase, r.Status.CompletionTime = v1alpha1.PhaseSucceeded, new(metav1.NewTime(r.Now))
}

// proceed never changes the outcome.
func (r retirement) proceed() {
	switch pending := r.Source != nil || r.UntidyAgents() != "" || r.Renaming.UnderWay(); {
	case r.Status.Over(), pending && !r.Waited(2*steps.Patience) && r.Ledger.Step == v1alpha1.StepRetiring:
	case r.ShieldedFromScaleDown():
		r.Step(v1alpha1.StepCleaning)
		r.Action = action.TidyReplacement
	default:
		r.outcome.SaySuccess()
		r.Status.Reservation = nil
		r.Step("")
	}
}
