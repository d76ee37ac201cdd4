package preflight

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// Bare reports whether no controller would recreate the pod.
func Bare(pod *corev1.Pod) bool { return metav1.GetControllerOfNoCopy(pod) == nil }

// KeepsName reports whether a move gives the replacement the pod's name even though no controller needs that.
func KeepsName(pod *corev1.Pod, asked *bool) bool {
	return ptr.Deref(asked, Bare(pod) && v1alpha1.SwitchOr(pod, v1alpha1.AnnotationKeepName, true))
}

// Finished reports whether all of the pod's containers have ended for good.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Irreplaceable says why nothing suggests that the pod may be restarted, or is empty. The pods of other
// controllers are restarted by each rollout, and one with a handoff hook passes its state on itself.
func Irreplaceable(pod *corev1.Pod) string {
	switch _, owner := Controller(pod.OwnerReferences); {
	case metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff):
	case owner.Empty():
		return "has no controller"
	case owner == KindJob:
		return "belongs to a Job"
	}
	return ""
}

// EvictedOutcome is what an eviction that goes ahead comes to.
func EvictedOutcome(pod *corev1.Pod) v1alpha1.Outcome {
	if Bare(pod) && !Finished(pod) {
		return v1alpha1.OutcomeLost
	}
	return v1alpha1.OutcomeEvicted
}

// AgainstInterim says what in the pod's object keeps its program out of an interim pod, or is empty.
func AgainstInterim(pod *corev1.Pod) string {
	switch _, owner := Controller(pod.OwnerReferences); {
	case !v1alpha1.SwitchOr(pod, v1alpha1.AnnotationInterimPod, true):
		return "its annotation " + v1alpha1.AnnotationInterimPod + " is false"
	case Unknown(owner):
		return "Drover does not know how that would take a second pod"
	case v1alpha1.PinsAddress(pod):
		return "it asks the CNI for its address"
	case len(hostPorts(pod)) > 0:
		return "it has a host port"
	}
	return ""
}
