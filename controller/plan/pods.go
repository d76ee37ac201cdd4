package plan

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// sourceStopped gives up, and returns true, if the old pod is going or gone.
func (d *decider) sourceStopped() bool {
	fate := fate(d.Source)
	if fate != "" {
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s", d.Migration.Spec.PodName, fate))
	}
	return fate != ""
}

// sourceRestarted gives up, and returns true, if the processes that were judged are no longer those that run.
func (d *decider) sourceRestarted() bool {
	restarted := replica.Restarts(d.Source) != d.ledger.Restarts
	if restarted {
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "A container of pod %s restarted", d.Source.Name))
	}
	return restarted
}

// replacementStands reports whether the replacement exists and can still take
// over. Otherwise it has it created, or gives up.
func (d *decider) replacementStands() bool {
	if d.status.TargetPodUID == "" {
		if d.Replacement == nil {
			if !d.cancelledOrLate("the API server to create the replacement") {
				d.buildReplacement(CreateReplacement)
			}
			return false
		}
		d.status.TargetPodUID = d.Replacement.UID
	}
	problem := d.replacementProblem()
	if problem != nil {
		d.giveUp(problem)
	}
	return problem == nil
}

func (d *decider) replacementProblem() *v1alpha1.Problem {
	pod, name, node := d.Replacement, d.status.TargetPod, d.status.TargetNode
	if pod != nil && pod.Status.Phase == corev1.PodFailed && strings.HasPrefix(pod.Status.Reason, "OutOf") && d.Migration.Spec.TargetNode != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The kubelet on %s rejected the replacement: %s", pod.Spec.NodeName, pod.Status.Message)
	}
	if fate := fate(pod); fate != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The replacement %s %s", name, fate)
	}
	if node != "" && d.Cluster.OutOfService(node) {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Node %s was deleted or declared out of service", node)
	}
	for _, status := range replica.Statuses(pod) {
		// ErrImagePull is left out: the kubelet's first retry comes with ImagePullBackOff.
		if waiting := status.State.Waiting; waiting != nil && slices.Contains([]string{"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, waiting.Reason) {
			return v1alpha1.Problemf(v1alpha1.ReasonImageUnavailable, "Node %s cannot get the image of container %s: %s", pod.Spec.NodeName, status.Name, waiting.Message)
		}
	}
	return nil
}

// awaitNode waits for the scheduler. Only with no target named is a full cluster worth waiting out.
func (d *decider) awaitNode() {
	refusal := unschedulable(d.Replacement)
	d.ledger.Unplaced = refusal != nil
	switch target := d.Migration.Spec.TargetNode; {
	case refusal == nil || d.Migration.DeletionTimestamp != nil:
		d.await("the scheduler to place the replacement " + d.status.TargetPod)
	case target != "":
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", target, refusal.Message))
	case d.late():
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node took the replacement in %s: %s", d.allowance(), refusal.Message))
	default:
		d.sayf("Waiting for a node with room for the replacement %s: %s", d.status.TargetPod, refusal.Message)
	}
}

// misplaced gives up, and returns true, if the replacement was bound against its affinity.
func (d *decider) misplaced() bool {
	node, target := d.Replacement.Spec.NodeName, d.Migration.Spec.TargetNode
	wrong := node == d.status.SourceNode || (target != "" && node != target)
	if problem := d.Placement.Barred[node]; problem != nil && !wrong {
		// It came to be barred after the replacement was made. The next one avoids it.
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", problem.Message))
		return true
	}
	if wrong {
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The replacement %s was bound to %s, against its node affinity", d.status.TargetPod, node))
	}
	return wrong
}

// targetLeaves gives up, and returns true, if a drain of the target has begun.
func (d *decider) targetLeaves() bool {
	why := d.Cluster.Leaving(d.status.TargetNode)
	if why != "" {
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Node %s %s", d.status.TargetNode, why))
	}
	return why != ""
}

// holds reports whether the migration is the pod's controller.
func (d *decider) holds(pod *corev1.Pod) bool {
	return pod != nil && metav1.IsControlledBy(pod, d.Migration)
}

// boundAt returns when the replacement was given its node.
func (d *decider) boundAt() time.Time {
	if scheduled := v1alpha1.PodCondition(d.Replacement, corev1.PodScheduled); scheduled != nil {
		return scheduled.LastTransitionTime.Time
	}
	return d.ledger.Since.Time
}

// fate says how a pod ended, or nothing if it has not.
func fate(pod *corev1.Pod) string {
	switch {
	case deleted(pod):
		return "was deleted"
	case ended(pod) && pod.Status.Message != "":
		return "has ended: " + pod.Status.Message
	case ended(pod):
		return "has ended"
	}
	return ""
}

func uidOf(pod *corev1.Pod) types.UID {
	if pod == nil {
		return ""
	}
	return pod.UID
}

func deleted(pod *corev1.Pod) bool { return pod == nil || pod.DeletionTimestamp != nil }

func ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// holdup says, in brackets, why one of the pod's containers does not run.
func holdup(pod *corev1.Pod) string {
	for _, status := range replica.Statuses(pod) {
		if waiting := status.State.Waiting; waiting != nil {
			return fmt.Sprintf(" (container %s: %s)", status.Name, strings.TrimSpace(waiting.Reason+" "+waiting.Message))
		}
	}
	return ""
}

// unschedulable returns the scheduler's refusal, unless it is preempting pods to make room.
func unschedulable(pod *corev1.Pod) *corev1.PodCondition {
	scheduled := v1alpha1.PodCondition(pod, corev1.PodScheduled)
	if scheduled == nil || scheduled.Reason != corev1.PodReasonUnschedulable || pod.Status.NominatedNodeName != "" {
		return nil
	}
	return scheduled
}

// serves reports whether a replacement is as ready as the old pod was. A gate on its role may never open.
func (d *decider) serves(pod *corev1.Pod) bool {
	return v1alpha1.PodHas(pod, corev1.PodReady) || d.ledger.SourceGated && v1alpha1.PodHas(pod, corev1.ContainersReady)
}
