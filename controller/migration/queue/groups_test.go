package queue

import (
	"testing"

	"github.com/stretchr/testify/assert"
	policyv1 "k8s.io/api/policy/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestAPodThatItsBudgetCountsTwiceLetsNoOtherMove(t *testing.T) {
	for _, c := range []struct {
		first   v1alpha1.Phase
		allowed int32
		waits   bool
	}{
		{v1alpha1.PhaseCopying, 1, true},
		{v1alpha1.PhaseCopying, 2, false},
		{v1alpha1.PhaseFinishing, 2, true},
		{v1alpha1.PhaseFinishing, 3, false},
	} {
		q, budget := newCluster(0, v1alpha1.MigrationLimits{}), policyv1.PodDisruptionBudget{}
		budget.Name, budget.Status.DisruptionsAllowed = "store", c.allowed
		first := q.add("a", "b")
		first.Status.Phase, first.Status.Strategy, first.Status.Ledger.Budgets = c.first, v1alpha1.StrategyLive, []string{budget.Name}
		second := q.add("c", "d")
		second.Namespace = q.All[0].Namespace
		assert.Equal(t, c.waits, q.BudgetWait(second, []policyv1.PodDisruptionBudget{budget}) != nil, "%+v", c)
	}
}
