package plan

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// retirement lets a live move succeed as soon as its replacement has taken over, and sees the old pod out
// afterwards. That pod is frozen, and only forwards what the nodes' proxies still send it.
type retirement struct {
	*move
	arrival arrival
	outcome outcome
}

// mayBegin reports whether both agents have said that all went well. Any other outcome waits for the old pod's end.
func (r retirement) mayBegin() bool {
	return r.live() && !r.status.Sequential && r.ledger.Cause == nil && !deleted(r.Replacement) &&
		r.status.CurrentSource().State == v1alpha1.SourceMoved && !r.arrival.unconfirmed() && r.arrival.loss() == nil
}

func (r retirement) begin() {
	if r.awaitsRestore() {
		r.action = TidyReplacement
		return
	}
	r.outcome.saySuccess()
	r.status.Phase, r.status.CompletionTime = v1alpha1.PhaseSucceeded, new(metav1.NewTime(r.Now))
}

// proceed never changes the outcome.
func (r retirement) proceed() {
	switch pending := r.Source != nil || r.untidyAgents() != ""; {
	case r.status.Over(), pending && !r.waited(2*patience) && r.ledger.Step == v1alpha1.StepRetiring:
	case r.shieldedFromScaleDown():
		r.step(v1alpha1.StepCleaning)
		r.action = TidyReplacement
	default:
		r.outcome.saySuccess()
		r.status.Reservation = nil
		r.step("")
	}
}
