package plan

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// arrivalUnconfirmed reports whether the target has yet to say that the resumed pod lost nothing.
func (d *decider) arrivalUnconfirmed() bool { return d.live() && !d.status.CurrentTarget().CleanedUp }

// lostOnArrival returns what a resumed pod lost. Without the target's word, the pod's own status tells.
func (d *decider) lostOnArrival() *v1alpha1.Problem {
	pod, reported := d.Replacement, d.status.CurrentTarget().Problem
	switch {
	case pod == nil:
	case pod.Status.Phase == corev1.PodSucceeded && replica.Restarts(pod) == 0:
		return nil // It ran to its end, which the target cannot tell from a lost sandbox.
	case reported == nil && d.arrivalUnconfirmed() && (replica.Restarts(pod) > 0 || ended(pod)):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "A container of %s ended before the agent on %s had confirmed its arrival", pod.Name, d.status.TargetNode)
	case reported == nil && d.live() && d.endedSinceResume():
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, and then one of its containers ended", pod.Name, d.status.TargetNode)
	}
	return reported
}

// endedSinceResume reports whether the moved memory is gone, other than by a program
// finishing its work. To say that the pod kept it would hide a cold start.
func (d *decider) endedSinceResume() bool {
	pod := d.Replacement
	if deleted(pod) {
		return false
	}
	return replica.Restarts(pod) > d.ledger.ParkedRestarts || slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
		if end := status.State.Terminated; end != nil && replica.FinishedBefore(pod).Has(status.Name) {
			return false
		} else if end != nil {
			return end.ExitCode != 0 || pod.Spec.RestartPolicy == corev1.RestartPolicyAlways
		}
		return status.State.Waiting != nil && status.LastTerminationState.Terminated != nil
	})
}
