package plan

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// hookGrace is how long a call to the handoff hook that is under way may still answer.
const hookGrace = 10 * time.Second

// undoing takes back an attempt that was given up.
type undoing struct {
	*move
	finishing  finishing
	sequential sequential
	attempts   attempts
	heldCopy   heldCopy
}

// proceed asks the agents to abort, by its mere name, and clears up once they have.
func (u undoing) proceed() {
	if u.live() && u.resumed() {
		u.finishing.begin()
		return
	}
	if u.sequential.takeSalvage() {
		return
	}
	if u.ledger.Step != v1alpha1.StepCleaning {
		switch {
		case !u.live() && u.ledger.UndoneFrom == v1alpha1.PhaseHandingOff && u.handedOver():
			u.finishing.begin()
		case u.live() && u.awaitOutcome(), !u.live() && u.awaitLastCall():
		default:
			u.step(v1alpha1.StepCleaning)
			if u.live() {
				u.status.Reason = ""
				u.blameDiscard()
			}
			u.attempts.sayUndoing("")
		}
		return
	}

	switch {
	case u.holds(u.Source) && u.Source.DeletionTimestamp == nil:
		u.action = ReturnSource
	case !deleted(u.Replacement):
		u.action = DeleteReplacement
	case u.Replacement != nil && !u.waited(patience):
		u.attempts.sayUndoing("the replacement " + u.status.TargetPod + " to go")
	case u.untidyAgents() != "" && (!u.waited(patience) || u.sourceMayBeFrozen()):
		u.attempts.sayUndoing(u.untidyAgents())
	case u.ledger.Sequence.Tries > 0:
		u.sequential.nextTry(u.sequential.setback())
	case u.ledger.Cause == nil:
		u.attempts.next()
	default:
		u.attempts.conclude(*u.finalCause())
	}
}

// awaitOutcome reports whether the replacement may still resume, or already has.
// The controller never decides that, so this wait has no bound.
func (u undoing) awaitOutcome() bool {
	mayResume := u.ledger.UndoneFrom == v1alpha1.PhaseCopying && !u.status.Sequential || u.ledger.UndoneFrom == v1alpha1.PhaseRestoring
	// A target that was told to resume may do so whatever the source has said.
	ordered := u.status.HeldCopy == v1alpha1.HeldCopyResume && u.status.CurrentTarget().State != v1alpha1.TargetAborted
	if !mayResume || len(u.agentProblems()) > 0 && !ordered {
		return false
	}
	source, target := u.status.SourceNode, u.status.TargetNode
	if u.Cluster.OutOfService(target) {
		u.status.TargetOutOfService = true
	}
	u.heldCopy.judge()
	committed := u.status.CurrentSource().State == v1alpha1.SourceCommitted
	switch {
	case u.status.TargetOutOfService && (u.Source == nil || len(u.agentProblems()) > 0):
		return false // No copy is left to resume or to thaw.
	case u.status.Sequential:
		u.sayf("Waiting for the agent on %s to say whether it restored the pod. %s", target, ifOffForGood(target))
	case committed && u.status.TargetOutOfService:
		u.status.Reason = v1alpha1.ReasonTargetLost
		u.sayf("The pod was committed to node %s, which is out of service. Waiting for the agent on %s to thaw the old pod.", target, source)
	case committed && (deleted(u.Replacement) || u.waited(patience)):
		u.status.Reason = v1alpha1.ReasonTargetLost
		u.heldCopy.sayTargetSilent()
	case committed:
		u.heldCopy.sayTargetSilent()
	case u.copyHeld():
		u.heldCopy.say()
	default:
		u.attempts.sayUndoing(fmt.Sprintf("the agent on %s or the one on %s to abort", source, target))
	}
	return true
}

// blameDiscard corrects the cause if the replacement ended only because the target
// discarded its copy, which ends a pod that is not restarted.
func (u undoing) blameDiscard() {
	cause, pod, problems := u.ledger.Cause, u.Replacement, u.agentProblems()
	if cause == nil || cause.Reason != v1alpha1.ReasonReplacementLost || deleted(pod) || !preflight.Finished(pod) || pod.Status.Reason != "" || len(problems) == 0 {
		return
	}
	if problem := mostTelling(problems); problem.Reason != v1alpha1.ReasonCancelled {
		u.ledger.Cause = problem
	}
}

// sourceMayBeFrozen reports whether the source has yet to learn that the target
// aborted. It can learn that, and offer a pod that it has deleted, only while the attempt lasts.
// A source that takes a stored checkpoint back reports Undone before it thaws.
func (u undoing) sourceMayBeFrozen() bool {
	return u.ledger.UndoneFrom == v1alpha1.PhaseCopying && !u.status.CurrentSource().CleanedUp &&
		(!deleted(u.Source) || u.deletedForCommit()) && !u.Cluster.OutOfService(u.status.SourceNode)
}

// awaitLastCall reports whether the hook may be about to hand the state to a replacement that is still there.
func (u undoing) awaitLastCall() bool {
	waiting := u.status.HandoffPeerIP != "" && u.status.CurrentSource().State == "" &&
		u.replacementProblem() == nil && !u.peerDied() && !u.waited(hookGrace)
	if waiting {
		u.attempts.sayUndoing("the last answer of the handoff hook")
	}
	return waiting
}

// finalCause weighs why the attempt was given up against what was reported since.
func (u undoing) finalCause() *v1alpha1.Problem {
	if u.status.TargetOutOfService && fate(u.Source) != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s is out of service, and the old pod is gone", u.status.TargetNode)
	}
	// The pod may have run on the lost target, and the thawed one knows nothing of that. No retry may hide it.
	for _, problem := range u.agentProblems() {
		if problem.Reason == v1alpha1.ReasonTargetLost {
			return &problem
		}
	}
	cause := u.ledger.Cause
	// The source's agent knows of a lost program before the kubelet has reported it.
	if source := u.status.CurrentSource(); len(source.Problems) > 0 && source.Problems[0].Reason == v1alpha1.ReasonPodStopped && cause.Reason != v1alpha1.ReasonPodStopped {
		return &source.Problems[0]
	}
	// The report that blameDiscard needs can come after the replacement's end.
	if problem := u.status.CurrentTarget().Problem; problem != nil && problem.Reason == v1alpha1.ReasonAgentRestarted && cause.Reason == v1alpha1.ReasonReplacementLost {
		cause = problem
	}
	if !u.cancelled() {
		cause = mostTelling(append([]v1alpha1.Problem{*cause}, u.agentProblems()...))
	}
	if fate := fate(u.Source); fate != "" && cause.Reason != v1alpha1.ReasonPodStopped {
		return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s, and the move was given up: %v", u.Migration.Spec.PodName, fate, cause)
	}
	return cause
}

func ifOffForGood(node string) string {
	return fmt.Sprintf("If node %s is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute", node, node, corev1.TaintNodeOutOfService)
}
