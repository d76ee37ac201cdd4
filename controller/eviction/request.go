// Package eviction decides what becomes of a pod that is asked to leave its node. It does no I/O.
package eviction

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// Spec returns the move that the pod asks for when it has to leave.
func Spec(pod *corev1.Pod) v1alpha1.PodMigrationSpec {
	spec := v1alpha1.PodMigrationSpec{PodName: pod.Name, Strategy: v1alpha1.StrategyAuto, KeepName: preflight.Bare(pod) && v1alpha1.KeepsNameOnEviction(pod)}
	spec.StepDown = pod.Labels[v1alpha1.LabelLeaderGroup] != ""
	switch policy := v1alpha1.EvictionPolicyOf(pod); {
	case policy == v1alpha1.OnEvictionHandoff:
		spec.Strategy = v1alpha1.StrategyHandoff
	case policy == v1alpha1.OnEvictionBlock && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff):
		spec.Strategy = v1alpha1.StrategyLive // A handoff without a hook would lose its state too.
	}
	return spec
}
