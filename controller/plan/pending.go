package plan

import (
	"cmp"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replica"
)

// quotaLag is how long a quota may go on counting the last attempt's replacement.
const quotaLag = 10 * time.Second

// retryDelay is the wait after the first fault, and a quarter of that after the second.
const retryDelay = 2 * time.Second

// pending makes the controller's own checks, and proposes a replacement if they pass.
func (d *decider) pending() {
	if d.awaitsStart() || d.cancelledOrLate("the controller's checks") {
		return
	}
	if d.Source == nil && d.status.SourcePodUID == "" {
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotFound, "There is no pod %s in namespace %s", d.Migration.Spec.PodName, d.Migration.Namespace))
		return
	}
	if d.Migration.Spec.AfterDeletion {
		d.findSuccessor()
		return
	}
	// A retry must not pass off a program that has restarted as the one that was to move.
	if d.status.SourcePodUID != "" && (d.sourceStopped() || d.live() && d.sourceRestarted()) {
		return
	}
	// Without a wait, a fault of one second would use up every attempt.
	if d.live() && !d.waited(time.Duration(d.ledger.Faults*d.ledger.Faults)*retryDelay) {
		d.sayf("Waiting a moment before attempt %d.", d.status.Attempt)
		return
	}
	if d.Survey.Rival != "" {
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "PodMigration %s is moving pod %s", d.Survey.Rival, d.Source.Name))
		return
	}
	d.ledger.Sequence, d.ledger.LeaderGroup = d.sequence(), d.Source.Labels[v1alpha1.LabelLeaderGroup]
	d.status.Sequential = d.ledger.Sequence.Why != ""
	if problems := d.objections(); len(problems) > 0 {
		d.conclude(problems...)
		return
	}
	d.buildReplacement(Propose)
}

// awaitsStart reports whether the first attempt waits for the pod's containers, or has failed for them.
func (d *decider) awaitsStart() bool {
	if d.Source == nil || d.status.SourcePodUID != "" || d.Migration.Spec.DryRun || d.Migration.DeletionTimestamp != nil || d.Survey.Rival != "" {
		return false
	}
	state := preflight.Starting(d.Source)
	if state != "" && d.late() {
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "After %s, pod %s %s", d.allowance(), d.Source.Name, state))
	} else if state != "" {
		d.sayf("Waiting for pod %s, which %s.", d.Source.Name, state)
	}
	return state != ""
}

// objections lists what rules out the attempt's strategy, short of asking an agent.
func (d *decider) objections() []v1alpha1.Problem {
	problems := preflight.Movable(d.Source)
	if target := d.Migration.Spec.TargetNode; target != "" {
		if problem := cmp.Or(d.Cluster.Target(target, d.Source.Spec.NodeName), d.Placement.Barred[target]); problem != nil {
			problems = append(problems, *problem)
		}
	} else if d.Placement.Hopeless != nil {
		problems = append(problems, *d.Placement.Hopeless)
	}
	if d.Survey.Rollout != "" {
		problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonRolloutPending, "Pod %s is yet to get %s", d.Source.Name, d.Survey.Rollout))
	}
	if d.Survey.Sharer != nil {
		problems = append(problems, *d.Survey.Sharer)
	}
	movable := len(problems) == 0
	volumes, single := preflight.Volumes(d.Source, d.Survey.Volumes, d.Migration.Spec.Strategy)
	problems = append(problems, volumes...)
	if !d.live() {
		if single != "" && d.handoffOrder() == v1alpha1.OrderHook {
			problems = append(problems, *v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "%s, and the handoff hook needs both pods to run at once", single))
		}
		return problems
	}
	problems = append(problems, preflight.Live(d.Source)...)
	if movable {
		if problem := d.nodeObjection(); problem != nil {
			problems = append(problems, *problem)
		}
	}
	return problems
}

// nodeObjection returns why the nodes rule out a live move. With no target
// named, a lack of room or of agents does not: an autoscaler may add a node.
func (d *decider) nodeObjection() *v1alpha1.Problem {
	needs, problem := d.needs()
	if problem != nil {
		return problem
	}
	if target := d.Migration.Spec.TargetNode; target != "" {
		return d.Cluster.Compatible(target, needs)
	}
	if shortage := d.Cluster.Census(needs).Shortage(); shortage != nil && shortage.Reason == v1alpha1.ReasonIncompatibleNode {
		return shortage
	}
	return nil
}

func (d *decider) handoffOrder() v1alpha1.HandoffOrder {
	_, owner := preflight.Controller(d.Source.OwnerReferences)
	switch {
	case d.status.Sequential:
		return v1alpha1.OrderRecreate
	case d.hasHook():
		return v1alpha1.OrderHook
	case owner == preflight.KindJob, d.Survey.Recreate, d.hasSingleNodeVolume():
		return v1alpha1.OrderStopFirst
	}
	return v1alpha1.OrderStartFirst
}

func (d *decider) hasHook() bool {
	return metav1.HasAnnotation(d.Source.ObjectMeta, v1alpha1.AnnotationHandoff)
}

// buildReplacement has the attempt's replacement proposed or created. That of a
// sequential move is a placeholder.
func (d *decider) buildReplacement(action Action) {
	avoid := slices.Collect(maps.Keys(d.Placement.Barred))
	var pod *corev1.Pod
	if d.live() {
		needs, problem := d.needs()
		if problem != nil {
			d.giveUp(problem)
			return
		}
		pod = replica.Live(d.Migration, d.Source, needs.Origin, append(avoid, d.Cluster.Census(needs).Unfit...))
	} else {
		if d.ledger.Order == "" {
			d.ledger.Order = d.handoffOrder()
			d.ledger.SingleNodeVolume = d.hasSingleNodeVolume()
		}
		pod = replica.Handoff(d.Migration, d.Source, d.ledger.Order)
		replica.Avoid(pod, d.Migration, d.Source, avoid)
	}
	if d.status.Sequential {
		replica.MakePlaceholder(pod, d.Placement.Crowded != "")
	}
	d.action, d.pod = action, pod
}

// Admitted returns the next move once the API server has answered Propose or
// CreateReplacement with a pod. The world holds the status of that decision.
func Admitted(world World, sent, admitted *corev1.Pod) Decision {
	d := newDecider(world)
	alteration := replica.Alteration(sent, admitted)
	switch {
	case d.status.Phase == v1alpha1.PhaseReplacing:
		// The placeholder was admitted unchanged, and now a restore is the only way on.
		d.status.TargetPodUID = admitted.UID
	case d.live() && alteration != nil:
		d.giveUp(alteration)
	case d.status.Phase != v1alpha1.PhasePending:
		d.status.TargetPodUID = admitted.UID
	default:
		d.beginAttempt()
	}
	return d.decision()
}

// Rejected is like Admitted, for a refusal.
func Rejected(world World, problem *v1alpha1.Problem) Decision {
	d := newDecider(world)
	switch {
	case d.status.Phase == v1alpha1.PhaseReplacing:
		d.replacementRejected(problem)
	case problem.Reason == v1alpha1.ReasonQuotaExceeded && d.status.Attempt > 1 && !d.Migration.Spec.DryRun && !d.waited(quotaLag):
		d.await("the quota to let go of the last replacement")
	default:
		d.giveUp(problem)
	}
	return d.decision()
}

func (d *decider) beginAttempt() {
	d.status.SourceNode, d.status.SourcePodUID = d.Source.Spec.NodeName, d.Source.UID
	d.ledger.Priority = ptr.Deref(d.Source.Spec.Priority, 0)
	switch {
	case d.live():
		d.ledger.Restarts = replica.Restarts(d.Source)
		d.status.SourceIPs = podIPs(d.Source)
		d.enter(v1alpha1.PhasePreflight)
		d.sayf("Waiting for %s.", d.inspection())
	case d.Migration.Spec.DryRun:
		d.forecast()
	default:
		d.enter(v1alpha1.PhaseQueued)
		d.sayf("Asking for its turn.")
	}
}

func (d *decider) hasSingleNodeVolume() bool {
	_, single := preflight.Volumes(d.Source, d.Survey.Volumes, d.Migration.Spec.Strategy)
	return single != ""
}

// needs returns what a live attempt asks of its target, or why the source rules one out.
func (d *decider) needs() (preflight.Needs, *v1alpha1.Problem) {
	return d.Cluster.Needs(d.Source, d.status.CurrentSource())
}
