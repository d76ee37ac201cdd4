package plan

import (
	"fmt"

	"drover.dev/drover/api/v1alpha1"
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
	case h.Migration.DeletionTimestamp != nil:
		h.attempts.giveUp(cancelled())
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
