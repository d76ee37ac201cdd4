package plan

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// handingOff brings the replacement to where it can take over. The old pod is untouched.
func (d *decider) handingOff() {
	if d.ledger.Order == v1alpha1.OrderSuccessor {
		d.handingToSuccessor()
		return
	}
	if d.handedOver() {
		d.beginFinishing()
		return
	}
	if d.sourceStopped() || !d.replacementStands() {
		return
	}
	if d.Replacement.Spec.NodeName == "" {
		d.awaitNode()
		return
	}
	if d.status.TargetNode == "" && d.misplaced() {
		return
	}
	d.status.TargetNode, d.ledger.Unplaced = d.Replacement.Spec.NodeName, false
	d.noteSource()

	switch {
	case d.Migration.DeletionTimestamp != nil:
		d.giveUp(cancelled())
	case d.status.HandoffPeerIP != "":
		d.awaitHook()
	case d.targetLeaves():
	case !d.prepared() && d.late():
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The replacement %s was not ready in %s%s",
			d.status.TargetPod, d.allowance(), holdup(d.Replacement)))
	case !d.prepared():
		d.sayf("Waiting for the replacement %s to be ready on %s.", d.status.TargetPod, d.status.TargetNode)
	case d.ledger.Order == v1alpha1.OrderHook:
		d.status.HandoffPeerIP = d.Replacement.Status.PodIP
		d.ledger.Restarts = replica.Restarts(d.Replacement)
		d.awaitHook()
	case d.ledger.Order != v1alpha1.OrderStartFirst && d.disruption() != nil:
		if exhausted := d.disruption(); d.late() {
			d.giveUp(exhausted)
		} else {
			d.sayf("Waiting for a disruption to be allowed. %s.", exhausted.Message)
		}
	case d.ledger.Order == v1alpha1.OrderRecreate:
		if d.reserved() {
			d.nextTry(nil)
		}
	default:
		d.beginFinishing()
	}
}

// prepared reports whether the replacement has come as far as it can beside the old pod.
func (d *decider) prepared() bool {
	switch pod := d.Replacement; d.ledger.Order {
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		return v1alpha1.PodHas(pod, corev1.ContainersReady) && pod.Status.PodIP != ""
	case v1alpha1.OrderRecreate:
		return held(pod)
	case v1alpha1.OrderStopFirst:
		// The kubelet pulls no image until the volumes are attached, and those wait for the old pod.
		return d.ledger.SingleNodeVolume || held(pod)
	default:
		return d.serves(pod)
	}
}

// held reports whether the kubelet has the images of the containers that start first, and has met the hold.
func held(pod *corev1.Pod) bool {
	first := pod.Status.ContainerStatuses
	if len(pod.Status.InitContainerStatuses) > 0 {
		first = pod.Status.InitContainerStatuses[:1]
	}
	return len(first) > 0 && !slices.ContainsFunc(first, func(status corev1.ContainerStatus) bool { return !replica.AtHold(status) })
}

func (d *decider) awaitHook() {
	awaited := fmt.Sprintf("the agent on %s to get 200 from the pod's handoff hook", d.status.SourceNode)
	switch {
	case d.peerDied():
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended during the handoff", d.status.TargetPod))
	case d.agentGaveUp():
	case d.late():
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonHandoffRefused, "The migration was still waiting for %s after %s", awaited, d.allowance()))
	default:
		d.sayf("Waiting for %s.", awaited)
	}
}

// peerDied reports whether the replacement may have lost what the hook gave it.
func (d *decider) peerDied() bool {
	pod := d.Replacement
	return replica.Restarts(pod) != d.ledger.Restarts ||
		slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
			return status.State.Terminated != nil && status.State.Terminated.ExitCode != 0
		})
}

// handedOver reports whether the hook answered 200, and the replacement still has the state.
func (d *decider) handedOver() bool {
	return d.status.CurrentSource().State == v1alpha1.SourceHandedOver && d.replacementProblem() == nil && !d.peerDied()
}
