package replacement

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

const (
	ownName  = "metadata.name"
	keptName = "metadata.annotations['" + v1alpha1.AnnotationName + "']"
)

// MakeInterim has a replacement's files, probes, hooks and subpaths take it for the pod of that name.
func MakeInterim(pod *corev1.Pod, name string) {
	pod.Annotations[v1alpha1.AnnotationName] = name
	redirect(&pod.Spec, ownName, keptName)
}

// rename turns the copy of an interim pod into the one with the name, on the same node. The scheduler is
// left out, since it would set the two against each other.
func rename(pod, interim *corev1.Pod, migration *v1alpha1.PodMigration) {
	delete(pod.Annotations, v1alpha1.AnnotationName)
	redirect(&pod.Spec, keptName, ownName)
	if pod.GenerateName == namePrefix(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}}) {
		pod.GenerateName = "" // The pod had none of its own.
	}
	if resize, postponed := interim.Annotations[v1alpha1.AnnotationResize]; postponed {
		pod.Annotations[v1alpha1.AnnotationResize] = resize
	}
	pod.Spec.NodeName = interim.Spec.NodeName
	// The first migration's reservation admits only a pod that it owns.
	first := *metav1.GetControllerOf(migration)
	first.Controller = nil
	pod.OwnerReferences = append(pod.OwnerReferences, first)
}

// Weightless lets a placeholder onto a node that has no room for it. Quotas and LimitRanges want the requests stated.
func Weightless(pod *corev1.Pod) {
	pod.Spec.Resources = nil
	for container := range Containers(&pod.Spec) {
		for name := range container.Resources.Requests {
			if isDivisible(name) {
				container.Resources.Requests[name] = resource.Quantity{}
			}
		}
	}
}

// isDivisible reports whether a container may request less of a resource than its limit.
func isDivisible(name corev1.ResourceName) bool {
	return name == corev1.ResourceCPU || name == corev1.ResourceMemory || name == corev1.ResourceEphemeralStorage
}

func redirect(spec *corev1.PodSpec, from, to string) {
	for _, field := range downwardFields(spec) {
		if field != nil && field.FieldPath == from {
			field.FieldPath = to
		}
	}
}

// downwardFields may hold nil.
func downwardFields(spec *corev1.PodSpec) (fields []*corev1.ObjectFieldSelector) {
	for container := range Containers(spec) {
		for _, variable := range container.Env {
			if variable.ValueFrom != nil {
				fields = append(fields, variable.ValueFrom.FieldRef)
			}
		}
	}
	var files []corev1.DownwardAPIVolumeFile
	for _, volume := range spec.Volumes {
		files = append(files, ptr.Deref(volume.DownwardAPI, corev1.DownwardAPIVolumeSource{}).Items...)
		for _, source := range ptr.Deref(volume.Projected, corev1.ProjectedVolumeSource{}).Sources {
			files = append(files, ptr.Deref(source.DownwardAPI, corev1.DownwardAPIProjection{}).Items...)
		}
	}
	for _, file := range files {
		fields = append(fields, file.FieldRef)
	}
	return fields
}
