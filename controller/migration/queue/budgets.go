package queue

import (
	"slices"

	policyv1 "k8s.io/api/policy/v1"

	"drover.dev/drover/api/v1alpha1"
)

// BudgetWait returns which of the pod's budgets has as many pods moving as it allows, or
// nil. One that allows no disruption still lets one move at a time: a live move is none.
func (q Queue) BudgetWait(m *migration, budgets []policyv1.PodDisruptionBudget) *v1alpha1.Problem {
	if !Beginning(m) {
		return nil
	}
	for _, budget := range budgets {
		moving := int32(len(q.others(m, func(other *migration) bool { return other.Namespace == m.Namespace && occupies(other, budget.Name) })))
		if allowed := max(budget.Status.DisruptionsAllowed, 1); moving >= allowed {
			return v1alpha1.Problemf(v1alpha1.ReasonBudgetBusy, "PodDisruptionBudget %s lets %d move at a time", budget.Name, allowed)
		}
	}
	return nil
}

// occupies leaves out a handoff that only waits for its old pod to end, which can take hours. The budget counts that itself.
func occupies(m *migration, budget string) bool {
	return m.Moving() && slices.Contains(m.Status.Ledger.Budgets, budget) && (m.Status.Strategy == v1alpha1.StrategyLive || !m.Status.Retiring())
}
