package replacement

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
)

// A pod's spec says what its containers should be, and its status what they are. A live move needs the latter.

func statusOf(pod *corev1.Pod, container string) (status corev1.ContainerStatus) {
	statuses := Statuses(pod)
	if i := slices.IndexFunc(statuses, func(s corev1.ContainerStatus) bool { return s.Name == container }); i >= 0 {
		return statuses[i]
	}
	return status
}

// PinImages makes a copy's containers ask for the very images that the source's run, and reports whether that changed any.
func PinImages(spec *corev1.PodSpec, source *corev1.Pod) (changed bool) {
	for container := range Containers(spec) {
		// An image that no registry has given to the node has no digest.
		if _, digest, known := strings.Cut(statusOf(source, container.Name).ImageID, "@"); known && !strings.Contains(container.Image, "@") {
			container.Image, changed = container.Image+"@"+digest, true
		}
	}
	return changed
}

// memorySize is a container's.
type memorySize struct {
	Request resource.Quantity `json:"request"`
	Limit   resource.Quantity `json:"limit"`
}

func (m memorySize) giveTo(container *corev1.Container) {
	container.Resources.Limits[corev1.ResourceMemory] = m.Limit
	if _, has := container.Resources.Requests[corev1.ResourceMemory]; has {
		container.Resources.Requests[corev1.ResourceMemory] = m.Request
	}
}

func memoryOf(resources *corev1.ResourceRequirements) memorySize {
	return memorySize{*resources.Requests.Memory(), *resources.Limits.Memory()}
}

func (m memorySize) exceeds(other memorySize) bool {
	return !other.Limit.IsZero() && m.Limit.Cmp(other.Limit) > 0
}

// postponeShrinking gives a copy the memory limits that the source's containers still have, since the kubelet lowers
// none below what is in use. Any other resize that is pending takes effect with the move.
func postponeShrinking(pod, source *corev1.Pod) {
	wanted := map[string]memorySize{}
	for container := range Containers(&pod.Spec) {
		if actual := statusOf(source, container.Name).Resources; actual != nil && memoryOf(actual).exceeds(memoryOf(&container.Resources)) {
			wanted[container.Name] = memoryOf(&container.Resources)
			memoryOf(actual).giveTo(container)
		}
	}
	if len(wanted) > 0 {
		text, _ := json.Marshal(wanted) // Quantities always encode.
		pod.Annotations[v1alpha1.AnnotationResize] = string(text)
	}
}

// Shrink asks again for what a move has postponed, and reports whether that changed the pod.
func Shrink(pod *corev1.Pod) (changed bool) {
	var wanted map[string]memorySize
	_ = json.Unmarshal([]byte(pod.Annotations[v1alpha1.AnnotationResize]), &wanted) // Nothing is no resize.
	for container := range Containers(&pod.Spec) {
		if size := wanted[container.Name]; memoryOf(&container.Resources).exceeds(size) {
			size.giveTo(container)
			changed = true
		}
	}
	return changed
}

// KeepDeadline leaves a copy that goes on with the source's work the rest of its activeDeadlineSeconds, which the kubelet counts from a pod's start.
func KeepDeadline(pod, source *corev1.Pod, now time.Time) {
	_, goesOn := pod.Annotations[v1alpha1.AnnotationAwaitRestore]
	if allowed, start := source.Spec.ActiveDeadlineSeconds, source.Status.StartTime; goesOn && allowed != nil && start != nil {
		pod.Spec.ActiveDeadlineSeconds = new(max(*allowed-int64(now.Sub(start.Time).Seconds()), 1))
	}
}
