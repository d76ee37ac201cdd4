package plan

import (
	"cmp"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// Forecasts reports whether the next decision may end a dry run, and so needs World.Room.
func Forecasts(m *v1alpha1.PodMigration) bool {
	return m.Spec.DryRun && (m.Status.Phase == v1alpha1.PhasePending && m.Status.Strategy == v1alpha1.StrategyHandoff ||
		m.Status.Phase == v1alpha1.PhasePreflight && m.Status.CurrentSource().State == v1alpha1.SourceChecked)
}

// forecast ends a dry run that has passed preflight.
func (d *decider) forecast() {
	if needs, _ := d.needs(); d.live() && d.Migration.Spec.TargetNode == "" {
		if shortage := d.Cluster.Census(needs).Shortage(); shortage != nil {
			d.giveUp(shortage)
			return
		}
	}
	if problem := cmp.Or(d.Room.Lack, d.disruption()); problem != nil {
		d.fail(*problem)
		return
	}
	d.ledger.Room = d.Room.Node
	d.succeed()
}

// foreseeEviction returns what `kubectl drain` would do to the pod of a dry run that has ended.
// It is empty where that dry run asked for another move than an eviction would, and for a
// pod that is moving already, since an eviction would wait for that.
func (d *decider) foreseeEviction() v1alpha1.Outcome {
	pod, spec := d.Source, &d.Migration.Spec
	if pod == nil || spec.TargetNode != "" || d.status.Reason == v1alpha1.ReasonAlreadyMigrating {
		return ""
	}
	policy := v1alpha1.EvictionPolicyOf(pod)
	passed, unasked := d.status.Phase == v1alpha1.PhaseSucceeded, d.ledger.RestartWithheld
	budgetShut := preflight.Disruption(pod, d.Budgets) != nil
	keepsName := preflight.Bare(pod) && v1alpha1.KeepsNameOnEviction(pod)
	switch {
	case preflight.OfItsNode(pod):
		return v1alpha1.OutcomeSkipped
	case policy == "" || policy == v1alpha1.OnEvictionEvict:
	case policy != v1alpha1.OnEvictionHandoff && spec.Strategy == v1alpha1.StrategyHandoff:
		return ""
	case policy != v1alpha1.OnEvictionHandoff && passed && d.live() && (!budgetShut || !keepsName):
		return v1alpha1.OutcomeMoved
	case budgetShut, policy == v1alpha1.OnEvictionBlock && (!d.hasHook() || !passed && !unasked):
		return v1alpha1.OutcomeBlocked
	case passed || unasked:
		return v1alpha1.OutcomeHandedOff
	}
	if budgetShut {
		return v1alpha1.OutcomeBlocked
	}
	return preflight.EvictedOutcome(pod)
}
