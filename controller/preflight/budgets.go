package preflight

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// BudgetsOf returns those of its namespace's budgets that select the pod.
func BudgetsOf(pod *corev1.Pod, all []policyv1.PodDisruptionBudget) []policyv1.PodDisruptionBudget {
	return slices.DeleteFunc(slices.Clone(all), func(budget policyv1.PodDisruptionBudget) bool { return !selects(budget.Spec.Selector, pod) })
}

// selects takes a missing or malformed selector to match nothing.
func selects(selector *metav1.LabelSelector, pod *corev1.Pod) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(pod.Labels))
}

// Disruption returns why the pod's budgets would refuse its eviction now.
func Disruption(pod *corev1.Pod, budgets []policyv1.PodDisruptionBudget) *v1alpha1.Problem {
	ready := v1alpha1.PodHas(pod, corev1.PodReady)
	for _, budget := range budgets {
		switch status := budget.Status; {
		case !ready && ptr.Deref(budget.Spec.UnhealthyPodEvictionPolicy, "") == policyv1.AlwaysAllow:
		case status.ObservedGeneration < budget.Generation:
			return v1alpha1.Problemf(v1alpha1.ReasonDisruptionBudget, "PodDisruptionBudget %s has not been processed yet", budget.Name)
		case !ready && status.DesiredHealthy > 0 && status.CurrentHealthy >= status.DesiredHealthy:
		case status.DisruptionsAllowed < 1:
			return v1alpha1.Problemf(v1alpha1.ReasonDisruptionBudget, "PodDisruptionBudget %s needs %d healthy pods, and has %d", budget.Name, status.DesiredHealthy, status.CurrentHealthy)
		}
	}
	return nil
}
