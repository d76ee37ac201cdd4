package plan

import (
	"fmt"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// handoff starts the replacement afresh.
type handoff struct {
	*move
	finishing  finishing
	attempts   attempts
	placer     placer
	sequential sequential
}

// prepare brings the replacement to where it can take over. The old pod is untouched.
func (h handoff) prepare() {
	if h.handedOver() {
		h.finishing.begin()
		return
	}
	if h.attempts.sourceStopped() || !h.placer.stands() {
		return
	}
	if h.Replacement.Spec.NodeName == "" {
		h.placer.awaitNode()
		return
	}
	if h.status.TargetNode == "" && h.placer.misplaced() {
		return
	}
	h.status.TargetNode, h.ledger.Unplaced = h.Replacement.Spec.NodeName, false
	h.noteSource()

	switch {
	case h.cancelled():
		h.attempts.giveUp(cancellation())
	case h.status.HandoffPeerIP != "":
		h.awaitHook()
	case h.attempts.targetLeaves():
	case !h.prepared() && h.late():
		h.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The replacement %s was not ready in %s%s",
			h.status.TargetPod, h.allowance(), holdup(h.Replacement)))
	case !h.prepared():
		h.sayf("Waiting for the replacement %s to be ready on %s.", h.status.TargetPod, h.status.TargetNode)
	case h.ledger.Order == v1alpha1.OrderHook:
		h.status.HandoffPeerIP = h.Replacement.Status.PodIP
		h.ledger.Restarts = replacement.Restarts(h.Replacement)
		h.awaitHook()
	case h.ledger.Order != v1alpha1.OrderStartFirst && h.disruption() != nil:
		if exhausted := h.disruption(); h.late() {
			h.attempts.giveUp(exhausted)
		} else {
			h.sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
		}
	case h.ledger.Order == v1alpha1.OrderRecreate:
		if h.sequential.reserved() {
			h.sequential.nextTry(nil)
		}
	default:
		h.finishing.begin()
	}
}

func (h handoff) awaitHook() {
	awaited := fmt.Sprintf("the agent on %s to get 200 from the pod's handoff hook", h.status.SourceNode)
	switch {
	case h.peerDied():
		h.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended during the handoff", h.status.TargetPod))
	case h.attempts.agentGaveUp():
	case h.late():
		h.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonHandoffRefused, "The migration was still waiting for %s after %s", awaited, h.allowance()))
	default:
		h.sayf("Waiting for %s.", awaited)
	}
}

// successorLag is how long a controller is given to make a pod in a deleted one's place.
const successorLag = 3 * time.Second

// successor hands a deleted pod's state to the pod that its controller has made.
type successor struct {
	*move
	outcome outcome
}

// find is the Pending phase of a handoff after a deletion. Drover owns
// neither pod of such a handoff, so it has nothing to finish or to undo.
func (s successor) find() {
	s.status.Strategy = v1alpha1.StrategyHandoff
	_, err := v1alpha1.ParseHook(s.Source.Annotations[v1alpha1.AnnotationHandoff])
	switch successor := s.Survey.Successor; {
	case err != nil:
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationHandoff, err))
	case s.Source.DeletionTimestamp == nil:
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "Pod %s is not being deleted", s.Source.Name))
	case successor == nil && s.waited(successorLag):
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The controller of %s made no pod in its place", s.Source.Name))
	case successor == nil:
		s.sayf("Waiting for the pod's controller to make its successor.")
	default:
		s.status.SourceNode, s.status.SourcePodUID = s.Source.Spec.NodeName, s.Source.UID
		s.status.TargetPod, s.status.TargetPodUID, s.ledger.Order = successor.Name, successor.UID, v1alpha1.OrderSuccessor
		s.enter(v1alpha1.PhaseHandingOff)
		s.sayf("Waiting for the successor %s to be ready.", successor.Name)
	}
}

func (s successor) handOver() {
	switch report, successor := s.status.CurrentSource(), s.Replacement; {
	case report.State == v1alpha1.SourceHandedOver:
		s.outcome.succeed()
	case report.State != "":
		s.outcome.fail(sourceProblems(report)...)
	case s.cancelled():
		s.outcome.fail(*cancellation())
	// The hook may have answered just before the pod ended.
	case (s.Source == nil || preflight.Finished(s.Source)) && (s.status.HandoffPeerIP == "" || s.waited(hookGrace)):
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s ended before it had handed over", s.Migration.Spec.PodName))
	case fate(successor) != "":
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s %s", s.status.TargetPod, fate(successor)))
	case s.late():
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s had not taken over after %s%s", successor.Name, s.allowance(), holdup(successor)))
	case s.status.HandoffPeerIP == "" && s.prepared():
		s.status.TargetNode, s.status.HandoffPeerIP, s.ledger.Restarts = successor.Spec.NodeName, successor.Status.PodIP, replacement.Restarts(successor)
		s.step("")
		s.sayf("Waiting for the agent on %s to get 200 from the pod's handoff hook.", s.status.SourceNode)
	}
}
