package replacement

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/shim/finished"
)

// Finished returns the exit codes of the pod's containers that have ended for good while it runs on.
func Finished(pod *corev1.Pod) finished.Containers {
	codes := finished.Containers{}
	for _, status := range pod.Status.ContainerStatuses {
		if end := status.State.Terminated; end != nil && !restarts(pod, status.Name, end.ExitCode) {
			codes[status.Name] = end.ExitCode
		}
	}
	return codes
}

// MayFinish reports whether the named container can end without the kubelet starting it again.
func MayFinish(pod *corev1.Pod, name string) bool { return !restarts(pod, name, 0) }

func restarts(pod *corev1.Pod, name string, code int32) bool {
	i := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == name })
	if i < 0 {
		return true
	}
	container := &pod.Spec.Containers[i]
	for _, rule := range container.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil && slices.Contains(codes.Values, code) == (codes.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	policy := corev1.RestartPolicy(ptr.Deref(container.RestartPolicy, corev1.ContainerRestartPolicy(pod.Spec.RestartPolicy)))
	return policy != corev1.RestartPolicyNever && (policy != corev1.RestartPolicyOnFailure || code != 0)
}

// FinishedBefore returns what Finished did for the pod that this one replaces.
func FinishedBefore(replacement *corev1.Pod) finished.Containers {
	return finished.Parse(replacement.Annotations[v1alpha1.AnnotationFinished])
}

// Running returns the containers that a live move of the pod carries.
func Running(pod *corev1.Pod) []corev1.Container {
	return without(LongRunning(&pod.Spec), Finished(pod))
}

// Awaited returns the containers of a replacement that are to be restored.
func Awaited(replacement *corev1.Pod) []corev1.Container {
	return without(LongRunning(&replacement.Spec), FinishedBefore(replacement))
}

func without(containers []corev1.Container, ended finished.Containers) []corev1.Container {
	return slices.DeleteFunc(containers, func(c corev1.Container) bool { return ended.Has(c.Name) })
}
