package plan

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
)

// hookGrace is how long a call to the handoff hook that is under way may still answer.
const hookGrace = 10 * time.Second

// undoing takes back an attempt that was given up.
type undoing struct {
	*steps.Move
	finishing  finishing
	sequential sequential
	attempts   steps.Attempts
	heldCopy   heldCopy
}

// proceed asks the agents to abort, by its mere name, and clears up once they have.
func (u undoing) proceed() {
	if u.Live() && u.Resumed() {
		u.finishing.begin()
		return
	}
	if u.sequential.takeSalvage() {
		return
	} else if len(u.Ledger.Standby.Tolerated) > 0 {
		u.Action = action.Relent // What follows may wait for the pod's end.
		return
	}
	if u.Ledger.Step != v1alpha1.StepCleaning {
		switch {
		case !u.Live() && u.Ledger.UndoneFrom == v1alpha1.PhaseHandingOff && u.HandedOver():
			u.finishing.begin()
		case u.Live() && u.awaitOutcome(), !u.Live() && u.awaitLastCall():
		default:
			u.Step(v1alpha1.StepCleaning)
			if u.Live() {
				u.Status.Reason = ""
				u.blameDiscard()
			}
			u.attempts.SayUndoing("")
		}
		return
	}

	switch {
	case u.Ledger.Standby.InDoubtSince != nil && u.Ledger.Sequence.Tries == 0:
		u.Action = action.Unshelter
	case u.Holds(u.Source) && u.Source.DeletionTimestamp == nil:
		u.Action = action.ReturnSource
	case !observed.Deleted(u.Replacement):
		u.Action = action.DeleteReplacement
	case u.Replacement != nil && !u.Waited(steps.Patience):
		u.attempts.SayUndoing("the replacement " + u.Status.TargetPod + " to go")
	case u.UntidyAgents() != "" && (!u.Waited(steps.Patience) || u.sourceMayBeFrozen()):
		u.attempts.SayUndoing(u.UntidyAgents())
	case u.Ledger.Sequence.Tries > 0:
		u.sequential.nextTry(u.sequential.setback())
	case u.Ledger.Shelter != "": // Until now the source could have offered a pod that it has deleted.
		u.Action = action.Unshelter
	case u.Ledger.Cause == nil:
		u.attempts.Next()
	default:
		u.attempts.Conclude(*u.finalCause())
	}
}

// awaitOutcome reports whether the replacement may still resume, or already has.
// The controller never decides that, so this wait has no bound.
func (u undoing) awaitOutcome() bool {
	mayResume := u.Ledger.UndoneFrom == v1alpha1.PhaseCopying && !u.Status.Sequential || u.Ledger.UndoneFrom == v1alpha1.PhaseRestoring
	// A target that was told to resume may do so whatever the source has said.
	ordered := u.Status.HeldCopy == v1alpha1.HeldCopyResume && u.Status.CurrentTarget().State != v1alpha1.TargetAborted
	if !mayResume || len(u.AgentProblems()) > 0 && !ordered {
		return false
	}
	source, target := u.Status.SourceNode, u.Status.TargetNode
	if u.Cluster.OutOfService(target) {
		u.Status.TargetOutOfService = true
	}
	u.heldCopy.judge()
	committed := u.Status.CurrentSource().State == v1alpha1.SourceCommitted
	switch {
	case u.Status.TargetOutOfService && (u.Source == nil || len(u.AgentProblems()) > 0):
		return false // No copy is left to resume or to thaw.
	case u.Status.Sequential:
		u.Sayf("Waiting for the agent on %s to say whether it restored the pod. %s", target, ifOffForGood(target))
	case committed && u.Status.TargetOutOfService:
		u.Status.Reason = v1alpha1.ReasonTargetLost
		u.Sayf("The pod was committed to node %s, which is out of service. Waiting for the agent on %s to thaw the old pod.", target, source)
	case committed && (observed.Deleted(u.Replacement) || u.Waited(steps.Patience)):
		u.Status.Reason = v1alpha1.ReasonTargetLost
		u.heldCopy.sayTargetSilent()
	case committed:
		u.heldCopy.sayTargetSilent()
	case u.CopyHeld():
		u.heldCopy.say()
	default:
		u.attempts.SayUndoing(fmt.Sprintf("the agent on %s or the one on %s to abort", source, target))
	}
	return true
}

// blameDiscard corrects the cause if the replacement ended only because the target
// discarded its copy, which ends a pod that is not restarted.
func (u undoing) blameDiscard() {
	cause, pod, problems := u.Ledger.Cause, u.Replacement, u.AgentProblems()
	if cause == nil || cause.Reason != v1alpha1.ReasonReplacementLost || observed.Deleted(pod) || !preflight.Finished(pod) || pod.Status.Reason != "" || len(problems) == 0 {
		return
	}
	if problem := observed.MostTelling(problems); problem.Reason != v1alpha1.ReasonCancelled {
		u.Ledger.Cause = problem
	}
}

// sourceMayBeFrozen reports whether the source has yet to learn that the target
// aborted. It can learn that, and offer a pod that it has deleted, only while the attempt lasts.
// A source that takes a stored checkpoint back reports Undone before it thaws.
func (u undoing) sourceMayBeFrozen() bool {
	return u.Ledger.UndoneFrom == v1alpha1.PhaseCopying && !u.Status.CurrentSource().CleanedUp &&
		(!observed.Deleted(u.Source) || u.DeletedForCommit()) && !u.Cluster.OutOfService(u.Status.SourceNode)
}

// awaitLastCall reports whether the hook may be about to hand the state to a replacement that is still there.
func (u undoing) awaitLastCall() bool {
	waiting := u.Status.HandoffPeerIP != "" && u.Status.CurrentSource().State == "" &&
		u.ReplacementProblem() == nil && !u.PeerDied() && !u.Waited(hookGrace)
	if waiting {
		u.attempts.SayUndoing("the last answer of the handoff hook")
	}
	return waiting
}

// finalCause weighs why the attempt was given up against what was reported since.
func (u undoing) finalCause() *v1alpha1.Problem {
	if u.Status.TargetOutOfService && observed.Fate(u.Source) != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s is out of service, and the old pod is gone", u.Status.TargetNode)
	}
	// The pod may have run on the lost target, and the thawed one knows nothing of that. No retry may hide it.
	for _, problem := range u.AgentProblems() {
		if problem.Reason == v1alpha1.ReasonTargetLost {
			return &problem
		}
	}
	cause := u.Ledger.Cause
	// The source's agent knows of a lost program before the kubelet has reported it.
	if source := u.Status.CurrentSource(); len(source.Problems) > 0 && source.Problems[0].Reason == v1alpha1.ReasonPodStopped && cause.Reason != v1alpha1.ReasonPodStopped {
		return &source.Problems[0]
	}
	// The report that blameDiscard needs can come after the replacement's end.
	if problem := u.Status.CurrentTarget().Problem; problem != nil && problem.Reason == v1alpha1.ReasonAgentRestarted && cause.Reason == v1alpha1.ReasonReplacementLost {
		cause = problem
	}
	if !u.Cancelled() {
		cause = observed.MostTelling(append([]v1alpha1.Problem{*cause}, u.AgentProblems()...))
	}
	if fate := observed.Fate(u.Source); fate != "" && cause.Reason != v1alpha1.ReasonPodStopped {
		return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s, and the move was given up: %v", u.Migration.Spec.PodName, fate, cause)
	}
	return cause
}

func ifOffForGood(node string) string {
	return fmt.Sprintf("If node %s is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute", node, node, corev1.TaintNodeOutOfService)
}
