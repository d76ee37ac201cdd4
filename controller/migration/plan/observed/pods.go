package observed

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// PodIPs lists the addresses in its status.
func PodIPs(pod *corev1.Pod) []string {
	var ips []string
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	return ips
}

// held reports whether the kubelet has the images of the containers that start first, and has met the hold.
func held(pod *corev1.Pod) bool {
	first := pod.Status.ContainerStatuses
	if len(pod.Status.InitContainerStatuses) > 0 {
		first = pod.Status.InitContainerStatuses[:1]
	}
	return len(first) > 0 && !slices.ContainsFunc(first, func(status corev1.ContainerStatus) bool { return !replacement.AtHold(status) })
}

// Fate says how a pod ended, or nothing if it has not.
func Fate(pod *corev1.Pod) string {
	switch {
	case Deleted(pod):
		return "was deleted"
	case preflight.Finished(pod) && pod.Status.Message != "":
		return "has ended: " + pod.Status.Message
	case preflight.Finished(pod):
		return "has ended"
	}
	return ""
}

// Deleted is true of a pod that is terminating, and of none.
func Deleted(pod *corev1.Pod) bool { return pod == nil || pod.DeletionTimestamp != nil }

// Holdup says, in brackets, why one of the pod's containers does not run.
func Holdup(pod *corev1.Pod) string {
	for _, status := range replacement.Statuses(pod) {
		if waiting := status.State.Waiting; waiting != nil {
			return fmt.Sprintf(" (container %s: %s)", status.Name, strings.TrimSpace(waiting.Reason+" "+waiting.Message))
		}
	}
	return ""
}

// BindingHeld reports whether the scheduler has found a node, and Drover's policy has kept the pod from it.
func BindingHeld(pod *corev1.Pod) bool {
	scheduled := v1alpha1.PodCondition(pod, corev1.PodScheduled)
	return scheduled != nil && scheduled.Reason == corev1.PodReasonSchedulerError && strings.Contains(scheduled.Message, v1alpha1.ReservationPolicy)
}

// Unschedulable returns the scheduler's refusal, unless it is preempting pods to make room.
func Unschedulable(pod *corev1.Pod) *corev1.PodCondition {
	scheduled := v1alpha1.PodCondition(pod, corev1.PodScheduled)
	if scheduled == nil || scheduled.Reason != corev1.PodReasonUnschedulable || pod.Status.NominatedNodeName != "" {
		return nil
	}
	return scheduled
}
