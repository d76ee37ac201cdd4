package steps

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Arrival judges what a pod that has resumed has lost.
type Arrival struct{ *Move }

// Unconfirmed reports whether the target has yet to say that the resumed pod lost nothing.
func (a Arrival) Unconfirmed() bool { return a.Live() && !a.Status.CurrentTarget().CleanedUp }

// Patience is how long the agents are waited for. A target that has not confirmed may be loading memory, or restarting.
func (a Arrival) Patience() time.Duration {
	if !a.Unconfirmed() || observed.Deleted(a.Replacement) || a.ranToItsEnd() || a.Loss() != nil {
		return Patience
	}
	return max(Patience, a.Timeout()) + time.Duration(a.Status.CurrentSource().MemoryBytes/observed.SlowestLoadRate)*time.Second
}

// Doubt returns why a pod that shows no loss still cannot be said to have arrived, once that wait is over.
func (a Arrival) Doubt() *v1alpha1.Problem {
	name, node := a.Status.TargetPod, a.Status.TargetNode
	switch {
	case !a.Unconfirmed() || a.ranToItsEnd():
		return nil
	case observed.Deleted(a.Replacement) || a.Cluster.OutOfService(node):
		return a.TargetLost()
	}
	return v1alpha1.Problemf(v1alpha1.ReasonUnconfirmed, "The pod resumed as %s on %s, whose agent has not said that all its memory is loaded", name, node)
}

// TargetLost is for a replacement that went, or whose node did, after the resume.
func (a Arrival) TargetLost() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, which was then deleted or declared out of service", a.Status.TargetPod, a.Status.TargetNode)
}

func (a Arrival) ranToItsEnd() bool {
	return a.Replacement != nil && a.Replacement.Status.Phase == corev1.PodSucceeded && replacement.Restarts(a.Replacement) == 0
}

// Loss returns what a resumed pod lost. Without the target's word, the pod's own status tells.
func (a Arrival) Loss() *v1alpha1.Problem {
	pod, reported := a.Replacement, a.Status.CurrentTarget().Problem
	switch {
	case pod == nil:
	case a.ranToItsEnd():
		return nil // The target cannot tell that from a lost sandbox.
	case reported != nil:
		if end := a.endSinceResume(); end != "" && !strings.Contains(reported.Message, "exit code") {
			return v1alpha1.Problemf(reported.Reason, "%s; %s", reported.Message, end)
		}
	case a.Unconfirmed() && (replacement.Restarts(pod) > 0 || preflight.Finished(pod)):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Before the agent on %s had confirmed the arrival of %s, %s",
			a.Status.TargetNode, pod.Name, cmp.Or(a.endSinceResume(), "one of its containers ended"))
	case a.Live() && a.endSinceResume() != "":
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, and then %s", pod.Name, a.Status.TargetNode, a.endSinceResume())
	}
	return reported
}

// endSinceResume says how the moved memory was lost, if it was, other than by a program
// finishing its work. To say that the pod kept it would hide a cold start.
func (a Arrival) endSinceResume() string {
	pod := a.Replacement
	if observed.Deleted(pod) {
		return ""
	}
	restarted := replacement.Restarts(pod) > a.Ledger.ParkedRestarts
	for _, status := range pod.Status.ContainerStatuses {
		end := status.State.Terminated
		if end != nil && !replacement.FinishedBefore(pod).Has(status.Name) && (end.ExitCode != 0 || pod.Spec.RestartPolicy == corev1.RestartPolicyAlways) {
			return v1alpha1.ContainerEnd(status.Name, end.ExitCode, end.Reason)
		}
	}
	for _, status := range replacement.Statuses(pod) {
		if end := status.LastTerminationState.Terminated; end != nil && (restarted || status.State.Waiting != nil) {
			return v1alpha1.ContainerEnd(status.Name, end.ExitCode, end.Reason)
		}
	}
	if restarted {
		return "one of its containers ended"
	}
	return ""
}

// SequenceFailure returns why a sequential live move failed although the pod exists again.
func (a Arrival) SequenceFailure() *v1alpha1.Problem {
	setback := a.Ledger.Sequence.Setback
	if setback == nil || a.Status.Checkpoint == nil {
		return nil
	}
	cause := strings.TrimRight(setback.Message, ". \n")
	restored := fmt.Sprintf("The pod was restored from its checkpoint as %s on %s", a.Status.TargetPod, a.Status.TargetNode)
	switch {
	case !a.Live():
		return v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "Pod %s started afresh, after %s: %s", a.Status.TargetPod, setback.Reason, cause)
	case a.Ledger.Cause != nil || a.Loss() != nil:
		return nil // That is graver.
	case a.Status.TargetNode == a.Status.SourceNode && !a.Migration.Renames() && !a.Status.FromStore() || setback.Reason == v1alpha1.ReasonTargetLost:
		return v1alpha1.Problemf(setback.Reason, "%s. %s", cause, restored)
	}
	return nil
}
