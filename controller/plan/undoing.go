package plan

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// hookGrace is how long a call to the handoff hook that is under way may still answer.
const hookGrace = 10 * time.Second

// undoing asks the agents to abort, by its mere name, and clears up once they have.
func (d *decider) undoing() {
	if d.live() && d.resumed() {
		d.beginFinishing()
		return
	}
	if d.takeSalvage() {
		return
	}
	if d.ledger.Step != v1alpha1.StepCleaning {
		switch {
		case !d.live() && d.ledger.UndoneFrom == v1alpha1.PhaseHandingOff && d.handedOver():
			d.beginFinishing()
		case d.live() && d.awaitOutcome(), !d.live() && d.awaitLastCall():
		default:
			d.step(v1alpha1.StepCleaning)
			if d.live() {
				d.status.Reason = ""
				d.blameDiscard()
			}
			d.sayUndoing("")
		}
		return
	}

	switch {
	case d.holds(d.Source) && d.Source.DeletionTimestamp == nil:
		d.action = ReturnSource
	case !deleted(d.Replacement):
		d.action = DeleteReplacement
	case d.Replacement != nil && !d.waited(patience):
		d.sayUndoing("the replacement " + d.status.TargetPod + " to go")
	case d.untidyAgents() != "" && (!d.waited(patience) || d.sourceMayBeFrozen()):
		d.sayUndoing(d.untidyAgents())
	case d.ledger.Sequence.Tries > 0:
		d.nextTry(d.setback())
	case d.ledger.Cause == nil:
		d.nextAttempt()
	default:
		d.conclude(*d.finalCause())
	}
}

// awaitOutcome reports whether the replacement may still resume, or already has.
// The controller never decides that, so this wait has no bound.
func (d *decider) awaitOutcome() bool {
	mayResume := d.ledger.UndoneFrom == v1alpha1.PhaseCopying && !d.status.Sequential || d.ledger.UndoneFrom == v1alpha1.PhaseRestoring
	// A target that was told to resume may do so whatever the source has said.
	ordered := d.status.HeldCopy == v1alpha1.HeldCopyResume && d.status.CurrentTarget().State != v1alpha1.TargetAborted
	if !mayResume || len(d.agentProblems()) > 0 && !ordered {
		return false
	}
	source, target := d.status.SourceNode, d.status.TargetNode
	if d.Cluster.OutOfService(target) {
		d.status.TargetOutOfService = true
	}
	d.judgeHeldCopy()
	committed := d.status.CurrentSource().State == v1alpha1.SourceCommitted
	switch {
	case d.status.TargetOutOfService && (d.Source == nil || len(d.agentProblems()) > 0):
		return false // No copy is left to resume or to thaw.
	case d.status.Sequential:
		d.sayf("Waiting for the agent on %s to say whether it restored the pod. %s", target, ifOffForGood(target))
	case committed && d.status.TargetOutOfService:
		d.status.Reason = v1alpha1.ReasonTargetLost
		d.sayf("The pod was committed to node %s, which is out of service. Waiting for the agent on %s to thaw the old pod.", target, source)
	case committed && (deleted(d.Replacement) || d.waited(patience)):
		d.status.Reason = v1alpha1.ReasonTargetLost
		d.sayTargetSilent()
	case committed:
		d.sayTargetSilent()
	case d.copyHeld():
		d.sayCopyHeld()
	default:
		d.sayUndoing(fmt.Sprintf("the agent on %s or the one on %s to abort", source, target))
	}
	return true
}

// blameDiscard corrects the cause if the replacement ended only because the target
// discarded its copy, which ends a pod that is not restarted.
func (d *decider) blameDiscard() {
	cause, pod, problems := d.ledger.Cause, d.Replacement, d.agentProblems()
	if cause == nil || cause.Reason != v1alpha1.ReasonReplacementLost || deleted(pod) || !ended(pod) || pod.Status.Reason != "" || len(problems) == 0 {
		return
	}
	if problem := mostTelling(problems); problem.Reason != v1alpha1.ReasonCancelled {
		d.ledger.Cause = problem
	}
}

func (d *decider) sayTargetSilent() {
	target := d.status.TargetNode
	d.sayf("The pod was committed to node %s, whose agent has not said whether it resumed, so the old pod stays frozen on %s. "+
		"Start drover-agent there, or, if the node is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute",
		target, d.status.SourceNode, target, corev1.TaintNodeOutOfService)
}

func ifOffForGood(node string) string {
	return fmt.Sprintf("If node %s is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute", node, node, corev1.TaintNodeOutOfService)
}

// sourceMayBeFrozen reports whether the source has yet to learn that the target
// aborted. It can learn that, and offer a pod that it has deleted, only while the attempt lasts.
// A source that takes a stored checkpoint back reports Undone before it thaws.
func (d *decider) sourceMayBeFrozen() bool {
	return d.ledger.UndoneFrom == v1alpha1.PhaseCopying && !d.status.CurrentSource().CleanedUp &&
		(!deleted(d.Source) || d.deletedForCommit()) && !d.Cluster.OutOfService(d.status.SourceNode)
}

// awaitLastCall reports whether the hook may be about to hand the state to a replacement that is still there.
func (d *decider) awaitLastCall() bool {
	waiting := d.status.HandoffPeerIP != "" && d.status.CurrentSource().State == "" &&
		d.replacementProblem() == nil && !d.peerDied() && !d.waited(hookGrace)
	if waiting {
		d.sayUndoing("the last answer of the handoff hook")
	}
	return waiting
}

// untidyAgents names the wait for the agents that took part in a live attempt and have not cleaned up.
func (d *decider) untidyAgents() string {
	if !d.live() {
		return ""
	}
	copied := d.ledger.UndoneFrom == v1alpha1.PhaseCopying || d.status.Phase == v1alpha1.PhaseFinishing && !d.status.Sequential
	var nodes []string
	if copied && !d.status.CurrentSource().CleanedUp && !d.Cluster.OutOfService(d.status.SourceNode) {
		nodes = append(nodes, d.status.SourceNode)
	}
	if target := d.status.CurrentTarget(); target.State != "" && !target.CleanedUp && !d.Cluster.OutOfService(d.status.TargetNode) {
		nodes = append(nodes, d.status.TargetNode)
	}
	if nodes == nil {
		return ""
	}
	return "the agent on " + strings.Join(nodes, " and on ") + " to clean up"
}

// finalCause weighs why the attempt was given up against what was reported since.
func (d *decider) finalCause() *v1alpha1.Problem {
	if d.status.TargetOutOfService && fate(d.Source) != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s is out of service, and the old pod is gone", d.status.TargetNode)
	}
	// The pod may have run on the lost target, and the thawed one knows nothing of that. No retry may hide it.
	for _, problem := range d.agentProblems() {
		if problem.Reason == v1alpha1.ReasonTargetLost {
			return &problem
		}
	}
	cause := d.ledger.Cause
	// The source's agent knows of a lost program before the kubelet has reported it.
	if source := d.status.CurrentSource(); len(source.Problems) > 0 && source.Problems[0].Reason == v1alpha1.ReasonPodStopped && cause.Reason != v1alpha1.ReasonPodStopped {
		return &source.Problems[0]
	}
	// The report that blameDiscard needs can come after the replacement's end.
	if problem := d.status.CurrentTarget().Problem; problem != nil && problem.Reason == v1alpha1.ReasonAgentRestarted && cause.Reason == v1alpha1.ReasonReplacementLost {
		cause = problem
	}
	if d.Migration.DeletionTimestamp == nil {
		cause = mostTelling(append([]v1alpha1.Problem{*cause}, d.agentProblems()...))
	}
	if fate := fate(d.Source); fate != "" && cause.Reason != v1alpha1.ReasonPodStopped {
		return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s, and the move was given up: %v", d.Migration.Spec.PodName, fate, cause)
	}
	return cause
}

func (d *decider) sayUndoing(awaited string) {
	why := "Another node has become fit to take the pod"
	if cause := d.ledger.Cause; cause != nil {
		why = strings.TrimRight(cause.Error(), ". \n")
	}
	if awaited != "" {
		why += ". Waiting for " + awaited
	}
	d.sayf("Undoing attempt %d. %s.", d.status.Attempt, why)
}
