package replacement

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/shim/finished"
)

// Sum returns what tells whether a copy that is made of the pod now will still be true of it later.
func Sum(source *corev1.Pod) *v1alpha1.Copied {
	pod := source.DeepCopy()
	forgetOwn(pod)
	essence := struct {
		Spec     corev1.PodSpec
		Owner    *metav1.OwnerReference
		Finished finished.Containers
		Settings map[string]string
	}{pod.Spec, metav1.GetControllerOfNoCopy(pod), Finished(pod), maps.Clone(pod.Annotations)}
	essence.Spec.EphemeralContainers = nil
	maps.DeleteFunc(essence.Settings, func(key, _ string) bool { return !isDrovers(key) })
	text, _ := json.Marshal(essence) // What came as JSON can be again.
	spec, _ := json.Marshal(essence.Spec)
	return &v1alpha1.Copied{Essence: sum(string(text)), Spec: sum(string(spec)), Labels: sums(pod.Labels), Annotations: sums(pod.Annotations)}
}

// sum keeps values out of a status that every node can read.
func sum(text string) string {
	whole := sha256.Sum256([]byte(text))
	return hex.EncodeToString(whole[:8])
}

func sums(values map[string]string) map[string]string {
	summed := map[string]string{}
	for key, value := range values {
		summed[key] = sum(value)
	}
	return summed
}

// StandBy takes off a pod the labels by which a Service, a budget, a controller or a leader group would count it.
func StandBy(pod *corev1.Pod) {
	GiveLabelsBack(pod)
	labels := OwnersLabels(pod)
	if group, member := pod.Labels[v1alpha1.LabelLeaderGroup]; member {
		labels[v1alpha1.LabelLeaderGroup] = group
	}
	Withhold(pod, labels)
}

// CatchUp gives a copy its withheld labels, and what has changed in the source's labels and annotations since they were summed. What
// admission and the CNI gave it stays.
func CatchUp(pod, source *corev1.Pod, copied *v1alpha1.Copied) {
	source = source.DeepCopy()
	forgetOwn(source)
	GiveLabelsBack(pod)
	pod.Labels, pod.Annotations = caughtUp(pod.Labels, source.Labels, copied.Labels), caughtUp(pod.Annotations, source.Annotations, copied.Annotations)
}

func caughtUp(own, source, copied map[string]string) map[string]string {
	next := map[string]string{}
	for key, value := range own {
		if _, stays := source[key]; stays || copied[key] == "" {
			next[key] = value
		}
	}
	for key, value := range source {
		if sum(value) != copied[key] {
			next[key] = value
		}
	}
	return next
}
