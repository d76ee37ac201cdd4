package observed

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Facts is the world with the status as decided so far. Its methods change nothing.
type Facts struct {
	World
	Status *v1alpha1.PodMigrationStatus
	Ledger *v1alpha1.Ledger
}

// NewFacts copies the migration. The replacement's name derives from the status, so that copy holds the new one.
func NewFacts(world World) Facts {
	world.Migration = world.Migration.DeepCopy()
	return Facts{world, &world.Migration.Status, &world.Migration.Status.Ledger}
}

// Live reports whether the attempt is to keep the program running.
func (f *Facts) Live() bool { return f.Status.Strategy == v1alpha1.StrategyLive }

// Governed is the old pod as its policy has it judged.
func (f *Facts) Governed() *corev1.Pod { return f.Status.Policy.Govern(f.Source) }

// Cancelled is also true of a standby whose caller no longer wants the move.
func (f *Facts) Cancelled() bool {
	call := f.Ledger.Standby.Call
	return f.Migration.Cancelled() || call != nil && !f.Ledger.Standby.FailingOver && (f.Caller == nil || f.Caller.UID != call.UID || !Calls(f.Caller, f.Migration))
}

// Holds reports whether the migration is the pod's controller.
func (f *Facts) Holds(pod *corev1.Pod) bool {
	return pod != nil && metav1.IsControlledBy(pod, f.Migration)
}

// HasHook reports whether the old pod takes part in a handoff.
func (f *Facts) HasHook() bool {
	return metav1.HasAnnotation(f.Source.ObjectMeta, v1alpha1.AnnotationHandoff)
}

// Needs returns what a live attempt asks of its target, or why the source rules one out.
func (f *Facts) Needs() (preflight.Needs, *v1alpha1.Problem) {
	return f.Cluster.Needs(f.Source, f.Status.CurrentSource())
}

// Disruption returns why the pod may not be interrupted now, if the attempt would interrupt it.
func (f *Facts) Disruption() *v1alpha1.Problem {
	if f.Live() && !f.Status.Sequential || f.Migration.Renames() || f.Ledger.Storing.Mode == v1alpha1.StoreSnapshot ||
		f.Migration.StandsBy() || f.Ledger.Standby.FailingOver {
		return nil
	}
	return preflight.Disruption(f.Source, f.Budgets)
}

// ReplacementProblem returns why the replacement can no longer take over, if it cannot.
func (f *Facts) ReplacementProblem() *v1alpha1.Problem {
	pod, name, node := f.Replacement, f.Status.TargetPod, f.Status.TargetNode
	if pod != nil && pod.Status.Phase == corev1.PodFailed && strings.HasPrefix(pod.Status.Reason, "OutOf") && f.Migration.Spec.TargetNode != "" {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The kubelet on %s rejected the replacement: %s", pod.Spec.NodeName, pod.Status.Message)
	}
	if fate := Fate(pod); fate != "" {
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

// Serves reports whether a replacement is as ready as the old pod was. A gate on its role may never open.
func (f *Facts) Serves(pod *corev1.Pod) bool {
	return v1alpha1.PodHas(pod, corev1.PodReady) || f.Ledger.SourceGated && v1alpha1.PodHas(pod, corev1.ContainersReady)
}

// PeerDied reports whether the replacement may have lost what the hook gave it.
func (f *Facts) PeerDied() bool {
	pod := f.Replacement
	return replacement.Restarts(pod) != f.Ledger.Restarts ||
		slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
			return status.State.Terminated != nil && status.State.Terminated.ExitCode != 0
		})
}

// Prepared reports whether the replacement has come as far as it can beside the old pod.
func (f *Facts) Prepared() bool {
	switch pod := f.Replacement; f.Ledger.Order {
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		return v1alpha1.PodHas(pod, corev1.ContainersReady) && pod.Status.PodIP != ""
	case v1alpha1.OrderRecreate:
		return held(pod)
	case v1alpha1.OrderStopFirst:
		// The kubelet pulls no image until the volumes are attached, and those wait for the old pod.
		return f.Ledger.SingleNodeVolume || held(pod)
	default:
		return f.Serves(pod)
	}
}

// AddressUnseen reports whether the cached replacement is from before its sandbox. Other nodes
// learn its addresses from the status.
func (f *Facts) AddressUnseen() bool {
	return len(f.Status.SourceIPs) > 0 && len(f.Replacement.Status.PodIPs) == 0
}

// SourceGone does not believe a taint on a node that still reports.
func (f *Facts) SourceGone() bool {
	return f.Cluster.OutOfService(f.Status.SourceNode) && !f.Cluster.Ready(f.Status.SourceNode)
}

// DeletedByOwner leaves out a pod that was evicted, or removed with its node.
func (f *Facts) DeletedByOwner() bool {
	if f.Source == nil {
		return !f.Cluster.OutOfService(f.Status.SourceNode)
	}
	return f.Source.DeletionTimestamp != nil && !v1alpha1.PodHas(f.Source, corev1.DisruptionTarget)
}

// DeletedForCommit reports whether the source's agent has deleted the old pod, or may have while nobody looked.
func (f *Facts) DeletedForCommit() bool {
	if !f.Status.Engine.OnStockRuntime() || f.Status.Sequential {
		return false
	}
	return Deleted(f.Source) && !f.Ledger.DeletedByOther
}

// Parked names the wait of the Parking phase.
func (f *Facts) Parked() string {
	return fmt.Sprintf("the kubelet and the agent on %s to park the replacement %s", f.Status.TargetNode, f.Status.TargetPod)
}

// Copied names the wait of the Copying phase.
func (f *Facts) Copied() string {
	return fmt.Sprintf("the agents to move the pod from %s to %s", f.Status.SourceNode, f.Status.TargetNode)
}

// AwaitsRestore reports whether the replacement still needs an agent in order to start a container.
func (f *Facts) AwaitsRestore() bool {
	return !Deleted(f.Replacement) && metav1.HasAnnotation(f.Replacement.ObjectMeta, v1alpha1.AnnotationAwaitRestore)
}

// ShieldedFromScaleDown reports whether the replacement still has the deletion cost with which it was adopted.
func (f *Facts) ShieldedFromScaleDown() bool {
	return !Deleted(f.Replacement) && f.Replacement.Annotations[corev1.PodDeletionCost] == replacement.HighestDeletionCost &&
		f.Ledger.DeletionCost != replacement.HighestDeletionCost
}
