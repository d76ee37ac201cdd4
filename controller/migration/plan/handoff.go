package plan

import (
	"fmt"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

// handoff starts the replacement afresh.
type handoff struct {
	*steps.Move
	finishing  finishing
	attempts   steps.Attempts
	placer     steps.Placer
	sequential sequential
}

// prepare brings the replacement to where it can take over. The old pod is untouched.
func (h handoff) prepare() {
	if h.HandedOver() {
		h.finishing.begin()
		return
	}
	if h.attempts.SourceStopped() || !h.placer.Stands() {
		return
	}
	if h.Replacement.Spec.NodeName == "" {
		h.placer.AwaitNode()
		return
	}
	if h.Status.TargetNode == "" && h.placer.Misplaced() {
		return
	}
	h.Status.TargetNode, h.Ledger.Unplaced = h.Replacement.Spec.NodeName, false
	h.NoteSource()

	switch {
	case h.Cancelled():
		h.attempts.GiveUp(steps.Cancellation())
	case h.Status.HandoffPeerIP != "":
		h.awaitHook()
	case h.attempts.TargetLeaves():
	case !h.Prepared() && h.Late():
		h.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The replacement %s was not ready in %s%s",
			h.Status.TargetPod, h.Allowance(), observed.Holdup(h.Replacement)))
	case !h.Prepared():
		h.Sayf("Waiting for the replacement %s to be ready on %s.", h.Status.TargetPod, h.Status.TargetNode)
	case h.Ledger.Order == v1alpha1.OrderHook:
		h.Status.HandoffPeerIP = h.Replacement.Status.PodIP
		h.Ledger.Restarts = replacement.Restarts(h.Replacement)
		h.Step("") // That is progress, which gives an evacuation's hook its time.
		h.awaitHook()
	case h.Ledger.Order != v1alpha1.OrderStartFirst && h.Disruption() != nil:
		if exhausted := h.Disruption(); h.Late() {
			h.attempts.GiveUp(exhausted)
		} else {
			h.Sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
		}
	case h.Ledger.Order == v1alpha1.OrderRecreate:
		if h.sequential.reserved() {
			h.sequential.nextTry(nil)
		}
	default:
		h.finishing.begin()
	}
}

func (h handoff) awaitHook() {
	awaited := fmt.Sprintf("the agent on %s to get 200 from the pod's handoff hook", h.Status.SourceNode)
	switch {
	case h.PeerDied():
		h.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended during the handoff", h.Status.TargetPod))
	case h.attempts.AgentGaveUp():
	case h.Late():
		h.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonHandoffRefused, "The migration was still waiting for %s after %s", awaited, h.Allowance()))
	default:
		h.Sayf("Waiting for %s.", awaited)
	}
}
