package queue

import (
	"slices"
	"strconv"

	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// BudgetWait returns which of the pod's budgets has as many pods moving as it allows, or
// nil. One that allows no disruption still lets one move at a time: a live move is none.
func (q Queue) BudgetWait(m *migration, budgets []policyv1.PodDisruptionBudget) *v1alpha1.Problem {
	if !Beginning(m) {
		return nil
	}
	for _, budget := range budgets {
		moving := q.others(m, func(other *migration) bool { return other.Namespace == m.Namespace && occupies(other, budget.Name) })
		allowed := budget.Status.DisruptionsAllowed
		for _, other := range moving {
			if mayCountTwice(other) {
				allowed--
			}
		}
		if allowed = max(allowed, 1); len(moving) >= int(allowed) {
			return v1alpha1.Problemf(v1alpha1.ReasonBudgetBusy, "PodDisruptionBudget %s lets %d move at a time", budget.Name, allowed)
		}
	}
	return nil
}

// occupies leaves out a handoff that only waits for its old pod to end, which can take hours. The budget counts that itself.
func occupies(m *migration, budget string) bool {
	return m.Moving() && !m.Status.LacksName() && !m.Status.InStore() && slices.Contains(m.Status.Ledger.Budgets, budget) && (m.Status.Strategy == v1alpha1.StrategyLive || !m.Status.Retiring())
}

// mayCountTwice reports whether a budget may take both a moved pod and the frozen one that it left for healthy.
func mayCountTwice(m *migration) bool {
	return m.Status.Strategy == v1alpha1.StrategyLive && (m.Status.Phase == v1alpha1.PhaseFinishing || m.Status.Phase == v1alpha1.PhaseSucceeded)
}

// DrainWait holds a NodeDrain to its concurrency, if that has asked for all its moves at once.
func (q Queue) DrainWait(m *migration) *v1alpha1.Problem {
	drain := metav1.GetControllerOfNoCopy(m)
	limit, err := strconv.Atoi(m.Annotations[v1alpha1.AnnotationDrainConcurrency])
	if drain == nil || err != nil || !Beginning(m) {
		return nil
	}
	sibling := func(other *migration) bool {
		owner := metav1.GetControllerOfNoCopy(other)
		return owner != nil && owner.UID == drain.UID
	}
	moving := q.others(m, func(other *migration) bool {
		return sibling(other) && other.Status.TargetPod != "" && other.TakesDrainPlace()
	})
	waiting := append(q.others(m, func(other *migration) bool { return sibling(other) && Beginning(other) && !heldBack(other) }), m)
	q.inTurn(waiting, moving)
	if len(moving)+slices.Index(waiting, m) < limit {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "NodeDrain %s moves %d at a time (spec.concurrency)", drain.Name, limit)
}
