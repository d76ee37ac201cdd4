package v1alpha1

import (
	"cmp"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The conditions of a PodMigration and of a NodeDrain. They follow from the phase.
const (
	// ConditionFinished is True once nothing more will happen, however it ended.
	ConditionFinished = "Finished"
	// ConditionSucceeded is Unknown until the phase is final.
	ConditionSucceeded = "Succeeded"
)

// SetConditions brings them into line with the rest of the status.
func (s *PodMigrationStatus) SetConditions(generation int64) {
	s.Phase.setConditions(&s.Conditions, s.Over(), metav1.Condition{Reason: string(s.Reason), Message: s.Message, ObservedGeneration: generation})
}

// SetConditions brings them into line with the rest of the status.
func (s *NodeDrainStatus) SetConditions(generation int64) {
	s.Phase.setConditions(&s.Conditions, s.Phase.Final(), metav1.Condition{Reason: string(s.Reason), Message: s.Message, ObservedGeneration: generation})
}

func (p Phase) setConditions(conditions *[]metav1.Condition, over bool, outcome metav1.Condition) {
	const longestMessage = 32768
	finished, succeeded := metav1.ConditionFalse, metav1.ConditionFalse
	if over {
		finished = metav1.ConditionTrue
	}
	if p == PhaseSucceeded {
		succeeded = metav1.ConditionTrue
	} else if !p.Final() {
		succeeded, outcome.Reason, outcome.Message = metav1.ConditionUnknown, "", ""
	}
	outcome.Reason = cmp.Or(outcome.Reason, string(p), string(PhasePending))
	if runes := []rune(outcome.Message); len(runes) > longestMessage {
		outcome.Message = string(runes[:longestMessage])
	}
	outcome.Type, outcome.Status = ConditionFinished, finished
	meta.SetStatusCondition(conditions, outcome)
	outcome.Type, outcome.Status = ConditionSucceeded, succeeded
	meta.SetStatusCondition(conditions, outcome)
}
