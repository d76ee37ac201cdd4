package replacement

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// Withhold takes labels off a pod until GiveLabelsBack.
func Withhold(pod *corev1.Pod, labels map[string]string) {
	text, _ := json.Marshal(labels) // Strings always encode.
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationWithheld, string(text))
	for key := range labels {
		delete(pod.Labels, key)
	}
}

// GiveLabelsBack undoes Withhold, if that was called.
func GiveLabelsBack(pod *corev1.Pod) {
	var labels map[string]string
	_ = json.Unmarshal([]byte(pod.Annotations[v1alpha1.AnnotationWithheld]), &labels) // Nothing is no labels.
	for key, value := range labels {
		metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value)
	}
	delete(pod.Annotations, v1alpha1.AnnotationWithheld)
}

// OwnersLabels returns all but Drover's.
func OwnersLabels(pod *corev1.Pod) map[string]string {
	labels := maps.Clone(pod.Labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return isDrovers(key) })
	return labels
}

func isDrovers(key string) bool { return strings.HasPrefix(key, v1alpha1.GroupVersion.Group+"/") }

// Anonymize drops the labels that name the source or its owners, unless the placeholder is placed by them. An operator
// that finds those on a pod which it has not made deletes the pod, sooner than Withhold could come.
func Anonymize(placeholder, source *corev1.Pod) {
	names := []string{source.Name}
	for _, owner := range source.OwnerReferences {
		names = append(names, owner.Name)
	}
	var placedBy []string
	for _, selector := range placingSelectors(&placeholder.Spec) {
		placedBy = append(placedBy, SelectorKeys(selector)...)
	}
	maps.DeleteFunc(placeholder.Labels, func(key, value string) bool { return slices.Contains(names, value) && !slices.Contains(placedBy, key) })
}

func placingSelectors(spec *corev1.PodSpec) (selectors []*metav1.LabelSelector) {
	affinity := ptr.Deref(spec.Affinity, corev1.Affinity{})
	for _, term := range slices.Concat(ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution,
		ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{}).RequiredDuringSchedulingIgnoredDuringExecution) {
		selectors = append(selectors, term.LabelSelector)
	}
	for _, constraint := range spec.TopologySpreadConstraints {
		selectors = append(selectors, constraint.LabelSelector)
	}
	return selectors
}

// SelectorKeys returns the labels that a selector looks at. It may be nil.
func SelectorKeys(selector *metav1.LabelSelector) []string {
	if selector == nil {
		return nil
	}
	keys := slices.Collect(maps.Keys(selector.MatchLabels))
	for _, requirement := range selector.MatchExpressions {
		keys = append(keys, requirement.Key)
	}
	return keys
}
