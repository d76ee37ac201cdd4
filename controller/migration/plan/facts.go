package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// facts is the world with the status as decided so far. Its methods change nothing.
type facts struct {
	World
	status *v1alpha1.PodMigrationStatus
	ledger *v1alpha1.Ledger
}

func (f *facts) live() bool { return f.status.Strategy == v1alpha1.StrategyLive }

// governed is the old pod as its policy has it judged.
func (f *facts) governed() *corev1.Pod { return f.status.Policy.Govern(f.Source) }

// cancelled is also true of a standby whose caller no longer wants the move.
func (f *facts) cancelled() bool {
	call := f.ledger.Standby.Call
	return f.Migration.Cancelled() || call != nil && !f.ledger.Standby.FailingOver && (f.Caller == nil || f.Caller.UID != call.UID || !calls(f.Caller, f.Migration))
}

// waited reports whether the phase, or its step, has lasted so long.
func (f *facts) waited(duration time.Duration) bool {
	return !f.Now.Before(f.ledger.Since.Add(duration))
}

func (f *facts) timeout() time.Duration {
	return time.Duration(f.Migration.Spec.TimeoutSeconds) * time.Second
}

func (f *facts) late() bool {
	if f.ledger.Standby.FailingOver {
		return false // To give up would lose the only copy.
	} else if f.ledger.QueuedSince != nil {
		return f.overdue() || f.Migration.Spec.Evacuate && !f.StallsAt.IsZero() && !f.Now.Before(f.StallsAt)
	}
	return f.overdue() || !f.Now.Before(f.status.Deadline.Time)
}

// overdue reports whether spec.deadline has passed.
func (f *facts) overdue() bool {
	deadline := f.Migration.Spec.Deadline
	return deadline != nil && !f.Now.Before(deadline.Time)
}

// allowance names the time that has run out, and the setting that it came from.
func (f *facts) allowance() string {
	text := fmt.Sprintf("the %d seconds allowed", f.Migration.Spec.TimeoutSeconds)
	if f.overdue() {
		text = "the time until " + f.Migration.Spec.Deadline.UTC().Format(time.RFC3339)
	} else if f.Migration.Spec.Evacuate {
		text += " without progress"
	}
	if setting := f.Migration.Annotations[v1alpha1.AnnotationLimitedBy]; setting != "" {
		text += " (" + setting + ")"
	}
	return text
}

// holds reports whether the migration is the pod's controller.
func (f *facts) holds(pod *corev1.Pod) bool {
	return pod != nil && metav1.IsControlledBy(pod, f.Migration)
}

func (f *facts) hasHook() bool {
	return metav1.HasAnnotation(f.Source.ObjectMeta, v1alpha1.AnnotationHandoff)
}

// needs returns what a live attempt asks of its target, or why the source rules one out.
func (f *facts) needs() (preflight.Needs, *v1alpha1.Problem) {
	return f.Cluster.Needs(f.Source, f.status.CurrentSource())
}

// disruption returns why the pod may not be interrupted now, if the attempt would interrupt it.
func (f *facts) disruption() *v1alpha1.Problem {
	if f.live() && !f.status.Sequential || f.Migration.Renames() || f.ledger.Storing.Mode == v1alpha1.StoreSnapshot ||
		f.Migration.StandsBy() || f.ledger.Standby.FailingOver {
		return nil
	}
	return preflight.Disruption(f.Source, f.Budgets)
}

func (f *facts) replacementProblem() *v1alpha1.Problem {
	pod, name, node := f.Replacement, f.status.TargetPod, f.status.TargetNode
	if pod != nil && pod.Status.Phase == corev1.PodFailed && strings.HasPrefix(pod.Status.Reason, "OutOf") && f.Migration.Spec.TargetNode != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The kubelet on %s rejected the replacement: %s", pod.Spec.NodeName, pod.Status.Message)
	}
	if fate := fate(pod); fate != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The replacement %s %s", name, fate)
	}
	if node != "" && f.Cluster.OutOfService(node) {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Node %s was deleted or declared out of service", node)
	}
	for _, status := range replacement.Statuses(pod) {
		// ErrImagePull is left out: the kubelet's first retry comes with ImagePullBackOff.
		if waiting := status.State.Waiting; waiting != nil && slices.Contains([]string{"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}, waiting.Reason) {
			return v1alpha1.Problemf(v1alpha1.ReasonImageUnavailable, "Node %s cannot get the image of container %s: %s", pod.Spec.NodeName, status.Name, waiting.Message)
		}
	}
	return nil
}

// serves reports whether a replacement is as ready as the old pod was. A gate on its role may never open.
func (f *facts) serves(pod *corev1.Pod) bool {
	return v1alpha1.PodHas(pod, corev1.PodReady) || f.ledger.SourceGated && v1alpha1.PodHas(pod, corev1.ContainersReady)
}

// peerDied reports whether the replacement may have lost what the hook gave it.
func (f *facts) peerDied() bool {
	pod := f.Replacement
	return replacement.Restarts(pod) != f.ledger.Restarts ||
		slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
			return status.State.Terminated != nil && status.State.Terminated.ExitCode != 0
		})
}

// prepared reports whether the replacement has come as far as it can beside the old pod.
func (f *facts) prepared() bool {
	switch pod := f.Replacement; f.ledger.Order {
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		return v1alpha1.PodHas(pod, corev1.ContainersReady) && pod.Status.PodIP != ""
	case v1alpha1.OrderRecreate:
		return held(pod)
	case v1alpha1.OrderStopFirst:
		// The kubelet pulls no image until the volumes are attached, and those wait for the old pod.
		return f.ledger.SingleNodeVolume || held(pod)
	default:
		return f.serves(pod)
	}
}

// addressUnseen reports whether the cached replacement is from before its sandbox. Other nodes
// learn its addresses from the status.
func (f *facts) addressUnseen() bool {
	return len(f.status.SourceIPs) > 0 && len(f.Replacement.Status.PodIPs) == 0
}

// resumed does not count a lost target's report that comes after the source was told to thaw.
func (f *facts) resumed() bool {
	return f.status.CurrentSource().State == v1alpha1.SourceMoved ||
		f.status.CurrentTarget().State == v1alpha1.TargetResumed && !f.status.TargetOutOfService
}

func (f *facts) agentProblems() (problems []v1alpha1.Problem) {
	if source := f.status.CurrentSource(); source.State == v1alpha1.SourceUndone || source.State == v1alpha1.SourceRefused {
		problem := sourceProblems(source)[0]
		// The agent keeps the deadline too, but does not know where that came from.
		if problem.Reason == v1alpha1.ReasonDeadlineExceeded {
			problem.Message = "The pod was still being copied after " + f.allowance()
		}
		problems = append(problems, problem)
	}
	if target := f.status.CurrentTarget(); target.State == v1alpha1.TargetAborted {
		problems = append(problems, *cmp.Or(target.Problem, v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "The agent on %s aborted", f.status.TargetNode)))
	}
	return problems
}

// untidyAgents names the wait for the agents that took part in a live attempt and have not cleaned up.
func (f *facts) untidyAgents() string {
	if !f.live() {
		return ""
	}
	copied := f.ledger.UndoneFrom == v1alpha1.PhaseCopying || f.status.Retiring() && !f.status.Sequential
	var nodes []string
	if copied && !f.status.CurrentSource().CleanedUp && !f.Cluster.OutOfService(f.status.SourceNode) {
		nodes = append(nodes, f.status.SourceNode)
	}
	if target := f.status.CurrentTarget(); target.State != "" && !target.CleanedUp && !f.Cluster.OutOfService(f.status.TargetNode) {
		nodes = append(nodes, f.status.TargetNode)
	}
	if nodes == nil {
		return ""
	}
	return "the agent on " + strings.Join(nodes, " and on ") + " to clean up"
}

// handedOver reports whether the hook answered 200, and the replacement still has the state.
func (f *facts) handedOver() bool {
	return f.status.CurrentSource().State == v1alpha1.SourceHandedOver && f.replacementProblem() == nil && !f.peerDied()
}

// sourceCommitted reports whether the source is known to have recorded "go", and so never to have thawed.
func (f *facts) sourceCommitted() bool {
	source := f.status.CurrentSource()
	return source.State == v1alpha1.SourceCommitted && !source.Withdrawn() || source.State == v1alpha1.SourceMoved
}

func (f *facts) copyHeld() bool { return f.status.CurrentTarget().State == v1alpha1.TargetHeld }

// sourceGone does not believe a taint on a node that still reports.
func (f *facts) sourceGone() bool {
	return f.Cluster.OutOfService(f.status.SourceNode) && !f.Cluster.Ready(f.status.SourceNode)
}

// deletedByOwner leaves out a pod that was evicted, or removed with its node.
func (f *facts) deletedByOwner() bool {
	if f.Source == nil {
		return !f.Cluster.OutOfService(f.status.SourceNode)
	}
	return f.Source.DeletionTimestamp != nil && !v1alpha1.PodHas(f.Source, corev1.DisruptionTarget)
}

// deletedForCommit reports whether the source's agent has deleted the old pod, or may have while nobody looked.
func (f *facts) deletedForCommit() bool {
	if !f.status.Engine.OnStockRuntime() || f.status.Sequential {
		return false
	}
	return deleted(f.Source) && !f.ledger.DeletedByOther
}

func (f *facts) firstPause() int64 {
	return cmp.Or(f.status.CurrentSource().FrozenMilliseconds, f.status.CurrentTarget().FrozenMilliseconds)
}

func (f *facts) parked() string {
	return fmt.Sprintf("the kubelet and the agent on %s to park the replacement %s", f.status.TargetNode, f.status.TargetPod)
}

func (f *facts) copied() string {
	return fmt.Sprintf("the agents to move the pod from %s to %s", f.status.SourceNode, f.status.TargetNode)
}

// awaitsRestore reports whether the replacement still needs an agent in order to start a container.
func (f *facts) awaitsRestore() bool {
	return !deleted(f.Replacement) && metav1.HasAnnotation(f.Replacement.ObjectMeta, v1alpha1.AnnotationAwaitRestore)
}

// shieldedFromScaleDown reports whether the replacement still has the deletion cost with which it was adopted.
func (f *facts) shieldedFromScaleDown() bool {
	return !deleted(f.Replacement) && f.Replacement.Annotations[corev1.PodDeletionCost] == replacement.HighestDeletionCost &&
		f.ledger.DeletionCost != replacement.HighestDeletionCost
}

func podIPs(pod *corev1.Pod) []string {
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

// fate says how a pod ended, or nothing if it has not.
func fate(pod *corev1.Pod) string {
	switch {
	case deleted(pod):
		return "was deleted"
	case preflight.Finished(pod) && pod.Status.Message != "":
		return "has ended: " + pod.Status.Message
	case preflight.Finished(pod):
		return "has ended"
	}
	return ""
}

func deleted(pod *corev1.Pod) bool { return pod == nil || pod.DeletionTimestamp != nil }

// holdup says, in brackets, why one of the pod's containers does not run.
func holdup(pod *corev1.Pod) string {
	for _, status := range replacement.Statuses(pod) {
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
