package plan

import (
	"cmp"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// checks are the controller's own part of preflight.
type checks struct {
	*move
	attempts attempts
	outcome  outcome
}

// objections lists what rules out the attempt's strategy, short of asking an agent.
func (c checks) objections() []v1alpha1.Problem {
	if c.Survey.First != nil {
		return nil // The first move has made them of the same pod, for the same node.
	} else if c.Migration.Renames() {
		return []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "The PodMigration that owns this one has not asked for it")}
	}
	problems := preflight.Movable(c.governed())
	if target := c.Migration.Spec.TargetNode; target != "" {
		if problem := cmp.Or(c.Cluster.Target(target, c.Source.Spec.NodeName), c.Placement.Barred[target]); problem != nil {
			problems = append(problems, *problem)
		}
	} else if c.stores() {
		problems = append(problems, c.storeObjections()...)
	} else if c.Placement.Hopeless != nil {
		problems = append(problems, *c.Placement.Hopeless)
	}
	if c.Survey.Rollout != "" {
		problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonRolloutPending, "Pod %s is yet to get %s", c.Source.Name, c.Survey.Rollout))
	}
	if c.Survey.Sharer != nil {
		problems = append(problems, *c.Survey.Sharer)
	}
	if problem := volumeAhead(c.governed(), nil); problem != nil && c.Migration.Spec.Standby.Period() > 0 {
		problems = append(problems, *problem)
	}
	movable := len(problems) == 0
	volumes, single := preflight.Volumes(c.Source, c.Survey.Volumes, c.Migration.Terms().Strategy)
	problems = append(problems, volumes...)
	if !c.live() {
		if single != "" && c.handoffOrder() == v1alpha1.OrderHook {
			problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "%s, and the handoff hook needs both pods to run at once", single))
		}
		return problems
	}
	problems = append(problems, preflight.Live(c.governed())...)
	if c.Survey.Dependent != nil {
		problems = append(problems, *c.Survey.Dependent)
	}
	if movable {
		if problem := c.nodeObjection(); problem != nil {
			problems = append(problems, *problem)
		}
	}
	return problems
}

func (c checks) storeObjections() []v1alpha1.Problem {
	if !c.HasStore {
		return []v1alpha1.Problem{*v1alpha1.NoStore()}
	} else if problem := volumeAhead(c.governed(), nil); problem != nil && c.ledger.Storing.Mode == v1alpha1.StoreSnapshot {
		return []v1alpha1.Problem{*problem}
	}
	return nil
}

// nodeObjection returns why the nodes rule out a live move. With no target
// named, a lack of room or of agents does not: an autoscaler may add a node.
func (c checks) nodeObjection() *v1alpha1.Problem {
	needs, problem := c.needs()
	if problem != nil || c.stores() {
		return problem
	}
	if target := c.Migration.Spec.TargetNode; target != "" {
		return c.Cluster.Compatible(target, needs)
	}
	if shortage := c.Cluster.Census(needs).Shortage(); shortage != nil && shortage.Reason == v1alpha1.ReasonIncompatibleNode {
		return shortage
	}
	return nil
}

func (c checks) hasSingleNodeVolume() bool {
	_, single := preflight.Volumes(c.Source, c.Survey.Volumes, c.Migration.Terms().Strategy)
	return single != ""
}

// Why a move is sequential.
const (
	sameAddress      = "its replacement asks the CNI for the same address"
	singleNodeVolume = "a volume of its attaches to one node at a time"
	crowded          = "its own anti-affinity keeps a second pod out of its "
)

// sequence says why the attempt cannot have the pod and its replacement at once, if it cannot.
func (c checks) sequence() v1alpha1.Sequence {
	_, owner := preflight.Controller(c.Source.OwnerReferences)
	switch {
	case c.Migration.Renames() && c.ledger.Cramped:
		return v1alpha1.Sequence{Why: "its node has no room for a second such pod"}
	case c.Migration.Renames():
	case c.stores():
		return v1alpha1.Sequence{Why: "it goes to the store", KeepName: true}
	case owner == preflight.KindStatefulSet, preflight.Unknown(owner):
		return c.keepName("its " + owner.Kind + " knows it by its name")
	case !c.live() && c.hasHook():
		// The hook's state is worth more than a name.
	case preflight.KeepsName(c.Source, c.Migration.Spec.KeepName):
		return c.keepName("it keeps its name")
	case v1alpha1.PinsAddress(c.Source):
		return v1alpha1.Sequence{Why: sameAddress}
	case c.Placement.Crowded != "":
		return v1alpha1.Sequence{Why: crowded + c.Placement.Crowded}
	case c.hasSingleNodeVolume() && (c.live() || preflight.OnePodAtATime(c.Survey.Volumes)):
		return v1alpha1.Sequence{Why: singleNodeVolume}
	}
	return v1alpha1.Sequence{}
}

// keepName gives no reason where an interim pod will do.
func (c checks) keepName(why string) v1alpha1.Sequence {
	if !c.live() {
		return v1alpha1.Sequence{Why: why, KeepName: true}
	} else if obstacle := c.againstInterim(); obstacle != "" {
		return v1alpha1.Sequence{Why: why + " and " + obstacle, KeepName: true}
	}
	return v1alpha1.Sequence{KeepName: true}
}

func (c checks) handoffOrder() v1alpha1.HandoffOrder {
	_, owner := preflight.Controller(c.Source.OwnerReferences)
	switch {
	case c.status.Sequential:
		return v1alpha1.OrderRecreate
	case c.hasHook():
		return v1alpha1.OrderHook
	case owner == preflight.KindJob, c.Survey.Recreate, c.hasSingleNodeVolume():
		return v1alpha1.OrderStopFirst
	}
	return v1alpha1.OrderStartFirst
}

// forecast ends a dry run that has passed preflight.
func (c checks) forecast() {
	if c.stores() {
		c.Room = preflight.Room{}
	} else if needs, _ := c.needs(); c.live() && c.Migration.Spec.TargetNode == "" && c.attempts.stoppedBy(c.Cluster.Census(needs).Shortage()) {
		return
	}
	if c.Room.Lack == nil && c.cramped(c.Room.Node) {
		c.ledger.Cramped = true
		c.status.Sequential, c.ledger.Sequence = true, c.sequence()
	}
	if problem := cmp.Or(c.Room.Lack, c.disruption()); problem != nil {
		c.outcome.fail(*problem)
		return
	}
	c.ledger.Room = c.Room.Node
	c.outcome.succeed()
}

// Forecasts reports whether the next decision may end a dry run, and so needs World.Room.
func Forecasts(m *v1alpha1.PodMigration) bool {
	return m.Spec.DryRun && (m.Status.Phase == v1alpha1.PhasePending && m.Status.Strategy == v1alpha1.StrategyHandoff ||
		m.Status.Phase == v1alpha1.PhasePreflight && m.Status.CurrentSource().State == v1alpha1.SourceChecked)
}
