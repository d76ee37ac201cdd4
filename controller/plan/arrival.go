package plan

import (
	"cmp"
	"strings"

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
	case reported != nil:
		if end := d.endSinceResume(); end != "" && !strings.Contains(reported.Message, "exit code") {
			return v1alpha1.Problemf(reported.Reason, "%s; %s", reported.Message, end)
		}
	case d.arrivalUnconfirmed() && (replica.Restarts(pod) > 0 || ended(pod)):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Before the agent on %s had confirmed the arrival of %s, %s",
			d.status.TargetNode, pod.Name, cmp.Or(d.endSinceResume(), "one of its containers ended"))
	case d.live() && d.endSinceResume() != "":
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, and then %s", pod.Name, d.status.TargetNode, d.endSinceResume())
	}
	return reported
}

// endSinceResume says how the moved memory was lost, if it was, other than by a program
// finishing its work. To say that the pod kept it would hide a cold start.
func (d *decider) endSinceResume() string {
	pod := d.Replacement
	if deleted(pod) {
		return ""
	}
	restarted := replica.Restarts(pod) > d.ledger.ParkedRestarts
	for _, status := range pod.Status.ContainerStatuses {
		end := status.State.Terminated
		if end != nil && !replica.FinishedBefore(pod).Has(status.Name) && (end.ExitCode != 0 || pod.Spec.RestartPolicy == corev1.RestartPolicyAlways) {
			return v1alpha1.ContainerEnd(status.Name, end.ExitCode, end.Reason)
		}
	}
	for _, status := range replica.Statuses(pod) {
		if end := status.LastTerminationState.Terminated; end != nil && (restarted || status.State.Waiting != nil) {
			return v1alpha1.ContainerEnd(status.Name, end.ExitCode, end.Reason)
		}
	}
	if restarted {
		return "one of its containers ended"
	}
	return ""
}
