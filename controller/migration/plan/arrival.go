package plan

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// arrival judges what a pod that has resumed has lost.
type arrival struct{ *move }

// unconfirmed reports whether the target has yet to say that the resumed pod lost nothing.
func (a arrival) unconfirmed() bool { return a.live() && !a.status.CurrentTarget().CleanedUp }

// slowestLoadRate is in bytes a second.
const slowestLoadRate = 25 << 20

// patience is how long the agents are waited for. A target that has not confirmed may be loading memory, or restarting.
func (a arrival) patience() time.Duration {
	if !a.unconfirmed() || deleted(a.Replacement) || a.ranToItsEnd() || a.loss() != nil {
		return patience
	}
	return max(patience, a.timeout()) + time.Duration(a.status.CurrentSource().MemoryBytes/slowestLoadRate)*time.Second
}

// doubt returns why a pod that shows no loss still cannot be said to have arrived, once that wait is over.
func (a arrival) doubt() *v1alpha1.Problem {
	name, node := a.status.TargetPod, a.status.TargetNode
	switch {
	case !a.unconfirmed() || a.ranToItsEnd():
		return nil
	case deleted(a.Replacement) || a.Cluster.OutOfService(node):
		return a.targetLost()
	}
	return v1alpha1.Problemf(v1alpha1.ReasonUnconfirmed, "The pod resumed as %s on %s, whose agent has not said that all its memory is loaded", name, node)
}

func (a arrival) targetLost() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, which was then deleted or declared out of service", a.status.TargetPod, a.status.TargetNode)
}

func (a arrival) ranToItsEnd() bool {
	return a.Replacement != nil && a.Replacement.Status.Phase == corev1.PodSucceeded && replacement.Restarts(a.Replacement) == 0
}

// loss returns what a resumed pod lost. Without the target's word, the pod's own status tells.
func (a arrival) loss() *v1alpha1.Problem {
	pod, reported := a.Replacement, a.status.CurrentTarget().Problem
	switch {
	case pod == nil:
	case a.ranToItsEnd():
		return nil // The target cannot tell that from a lost sandbox.
	case reported != nil:
		if end := a.endSinceResume(); end != "" && !strings.Contains(reported.Message, "exit code") {
			return v1alpha1.Problemf(reported.Reason, "%s; %s", reported.Message, end)
		}
	case a.unconfirmed() && (replacement.Restarts(pod) > 0 || preflight.Finished(pod)):
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Before the agent on %s had confirmed the arrival of %s, %s",
			a.status.TargetNode, pod.Name, cmp.Or(a.endSinceResume(), "one of its containers ended"))
	case a.live() && a.endSinceResume() != "":
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, and then %s", pod.Name, a.status.TargetNode, a.endSinceResume())
	}
	return reported
}

// endSinceResume says how the moved memory was lost, if it was, other than by a program
// finishing its work. To say that the pod kept it would hide a cold start.
func (a arrival) endSinceResume() string {
	pod := a.Replacement
	if deleted(pod) {
		return ""
	}
	restarted := replacement.Restarts(pod) > a.ledger.ParkedRestarts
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

// sequenceFailure returns why a sequential live move failed although the pod exists again.
func (a arrival) sequenceFailure() *v1alpha1.Problem {
	setback := a.ledger.Sequence.Setback
	if setback == nil || a.status.Checkpoint == nil {
		return nil
	}
	cause := strings.TrimRight(setback.Message, ". \n")
	restored := fmt.Sprintf("The pod was restored from its checkpoint as %s on %s", a.status.TargetPod, a.status.TargetNode)
	switch {
	case !a.live():
		return v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "Pod %s started afresh, after %s: %s", a.status.TargetPod, setback.Reason, cause)
	case a.ledger.Cause != nil || a.loss() != nil:
		return nil // That is graver.
	case a.status.TargetNode == a.status.SourceNode && !a.Migration.Renames() && !a.status.FromStore() || setback.Reason == v1alpha1.ReasonTargetLost:
		return v1alpha1.Problemf(setback.Reason, "%s. %s", cause, restored)
	}
	return nil
}

// retirement lets a live move succeed as soon as its replacement has taken over, and sees the old pod out
// afterwards. That pod is frozen, and only forwards what the nodes' proxies still send it.
type retirement struct {
	*move
	arrival arrival
	outcome outcome
}

// mayBegin reports whether both agents have said that all went well. Any other outcome waits for the old pod's end.
func (r retirement) mayBegin() bool {
	return r.live() && !r.status.Sequential && r.ledger.Cause == nil && !deleted(r.Replacement) &&
		r.status.CurrentSource().State == v1alpha1.SourceMoved && !r.arrival.unconfirmed() && r.arrival.loss() == nil
}

func (r retirement) begin() {
	if r.awaitsRestore() {
		r.action = TidyReplacement
		return
	}
	r.outcome.saySuccess()
	r.status.Phase, r.status.CompletionTime = v1alpha1.PhaseSucceeded, new(metav1.NewTime(r.Now))
}

// proceed never changes the outcome.
func (r retirement) proceed() {
	switch pending := r.Source != nil || r.untidyAgents() != "" || r.Renaming.underWay(); {
	case r.status.Over(), pending && !r.waited(2*patience) && r.ledger.Step == v1alpha1.StepRetiring:
	case r.shieldedFromScaleDown():
		r.step(v1alpha1.StepCleaning)
		r.action = TidyReplacement
	default:
		r.outcome.saySuccess()
		r.status.Reservation = nil
		r.step("")
	}
}
