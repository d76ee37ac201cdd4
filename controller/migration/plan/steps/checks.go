package steps

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Checks are the controller's own part of preflight.
type Checks struct {
	*Move
	attempts Attempts
	outcome  Outcome
}

// Objections lists what rules out the attempt's strategy, short of asking an agent.
func (c Checks) Objections() []v1alpha1.Problem {
	if c.Survey.First != nil {
		return nil // The first move has made them of the same pod, for the same node.
	} else if c.Migration.Renames() {
		return []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "The PodMigration that owns this one has not asked for it")}
	}
	problems := preflight.Movable(c.Governed())
	if target := c.Migration.Spec.TargetNode; target != "" {
		if problem := cmp.Or(c.Cluster.Target(target, c.Source.Spec.NodeName), c.Placement.Barred[target]); problem != nil {
			problems = append(problems, *problem)
		}
	} else if c.Stores() {
		problems = append(problems, c.storeObjections()...)
	} else if c.Placement.Hopeless != nil && !c.HasStoreToFallBackOn() {
		problems = append(problems, *c.Placement.Hopeless)
	}
	if c.Survey.Rollout != "" {
		problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonRolloutPending, "Pod %s is yet to get %s", c.Source.Name, c.Survey.Rollout))
	}
	if c.Survey.Sharer != nil {
		problems = append(problems, *c.Survey.Sharer)
	}
	if problem := VolumeAhead(c.Governed(), nil); problem != nil && c.Migration.Spec.Standby.Period() > 0 {
		problems = append(problems, *problem)
	}
	movable := len(problems) == 0
	volumes, single := preflight.Volumes(c.Source, c.Survey.Volumes, c.Migration.Terms().Strategy)
	problems = append(problems, volumes...)
	if !c.Live() {
		if single != "" && c.handoffOrder() == v1alpha1.OrderHook {
			problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "%s, and the handoff hook needs both pods to run at once", single))
		}
		return problems
	}
	problems = append(problems, preflight.Live(c.Governed())...)
	if c.Survey.Dependent != nil {
		problems = append(problems, *c.Survey.Dependent)
	}
	if movable {
		if problem := c.NodeObjection(); problem != nil {
			problems = append(problems, *problem)
		}
	}
	return problems
}

func (c Checks) storeObjections() []v1alpha1.Problem {
	if !c.HasStore {
		return []v1alpha1.Problem{*v1alpha1.NoStore()}
	} else if problem := VolumeAhead(c.Governed(), nil); problem != nil && c.Ledger.Storing.Mode == v1alpha1.StoreSnapshot {
		return []v1alpha1.Problem{*problem}
	}
	return nil
}

// NodeObjection returns why the nodes rule out a live move. With no target
// named, a lack of room or of agents does not: an autoscaler may add a node. Nor does anything for a pod that
// is better off in the store until then.
func (c Checks) NodeObjection() *v1alpha1.Problem {
	needs, problem := c.Needs()
	if problem != nil || c.Stores() {
		return problem
	}
	if target := c.Migration.Spec.TargetNode; target != "" {
		return c.Cluster.Compatible(target, needs)
	}
	if unfit := c.Unfitness(); unfit != nil && unfit.Reason == v1alpha1.ReasonIncompatibleNode && (c.HasHook() || !c.HasStoreToFallBackOn()) {
		return unfit
	}
	return nil
}

// HasSingleNodeVolume needs the survey of the volumes.
func (c Checks) HasSingleNodeVolume() bool {
	_, single := preflight.Volumes(c.Source, c.Survey.Volumes, c.Migration.Terms().Strategy)
	return single != ""
}

// Sequence says why the attempt cannot have the pod and its replacement at once, if it cannot.
func (c Checks) Sequence() v1alpha1.Sequence {
	_, owner := preflight.Controller(c.Source.OwnerReferences)
	switch {
	case c.Migration.Renames() && c.Ledger.Cramped:
		return v1alpha1.Sequence{Why: "its node has no room for a second such pod"}
	case c.Migration.Renames():
	case c.Stores():
		return v1alpha1.Sequence{Why: "it goes to the store", KeepName: true}
	case owner == preflight.KindStatefulSet, preflight.Unknown(owner):
		return c.keepName("its " + owner.Kind + " knows it by its name")
	case !c.Live() && c.HasHook():
		// The hook's state is worth more than a name.
	case preflight.KeepsName(c.Source, c.Migration.Spec.KeepName):
		return c.keepName("it keeps its name")
	case v1alpha1.PinsAddress(c.Source):
		return v1alpha1.Sequence{Why: observed.SameAddress}
	case c.Placement.Crowded != "":
		return v1alpha1.Sequence{Why: observed.Crowded + c.Placement.Crowded}
	case c.HasSingleNodeVolume() && (c.Live() || preflight.OnePodAtATime(c.Survey.Volumes)):
		return v1alpha1.Sequence{Why: observed.SingleNodeVolume}
	}
	return v1alpha1.Sequence{}
}

// keepName gives no reason where an interim pod will do.
func (c Checks) keepName(why string) v1alpha1.Sequence {
	if !c.Live() {
		return v1alpha1.Sequence{Why: why, KeepName: true}
	} else if obstacle := c.AgainstInterim(); obstacle != "" {
		return v1alpha1.Sequence{Why: why + " and " + obstacle, KeepName: true}
	}
	return v1alpha1.Sequence{KeepName: true}
}

func (c Checks) handoffOrder() v1alpha1.HandoffOrder {
	_, owner := preflight.Controller(c.Source.OwnerReferences)
	switch {
	case c.Status.Sequential:
		return v1alpha1.OrderRecreate
	case c.HasHook():
		return v1alpha1.OrderHook
	case owner == preflight.KindJob, c.Survey.Recreate, c.HasSingleNodeVolume():
		return v1alpha1.OrderStopFirst
	}
	return v1alpha1.OrderStartFirst
}

// Forecast ends a dry run that has passed preflight.
func (c Checks) Forecast() {
	if c.Stores() {
		c.Room = preflight.Room{}
	} else if needs, _ := c.Needs(); c.Live() && c.Migration.Spec.TargetNode == "" {
		if lack := cmp.Or(c.Placement.Hopeless, c.Cluster.Census(needs).Shortage()); lack != nil {
			c.Ledger.LacksOnlyNode = true
			c.attempts.GiveUp(lack)
			return
		}
	}
	if c.Room.Lack == nil && c.Cramped(c.Room.Node) {
		c.Ledger.Cramped = true
		c.Status.Sequential, c.Ledger.Sequence = true, c.Sequence()
	}
	if problem := cmp.Or(c.Room.Lack, c.Disruption()); problem != nil {
		c.outcome.Fail(*problem)
		return
	}
	c.Ledger.Room = c.Room.Node
	c.outcome.Succeed()
}

// VolumeAhead is for a pod that runs on after its state was taken. annotations may allow it too.
func VolumeAhead(pod *corev1.Pod, annotations map[string]string) *v1alpha1.Problem {
	if len(replacement.SharedMounts(pod)) == 0 || allow.Of(pod.Annotations).Has(allow.VolumeAhead) || allow.Of(annotations).Has(allow.VolumeAhead) {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume,
		"The pod can write to a volume, which would be ahead of the memory in a snapshot or a standby (%s)", allow.VolumeAhead.Hint())
}
