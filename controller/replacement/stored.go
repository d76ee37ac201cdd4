package replacement

import (
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// noNode stands for the source of a pod that comes from the store, and so may go anywhere.
const noNode = "none.drover.dev"

// Stored returns the template to keep with a snapshot. Its status has the digests of the images, whose tags may move.
func Stored(migration *v1alpha1.PodMigration, source *corev1.Pod, origin Origin) *corev1.Pod {
	pod := Template(migration, source, &origin, true)
	pod.Status = corev1.PodStatus{InitContainerStatuses: source.Status.InitContainerStatuses, ContainerStatuses: source.Status.ContainerStatuses}
	return pod
}

// StoredOrigin returns that of a snapshot's processes.
func StoredOrigin(template *corev1.Pod) Origin {
	var record originRecord
	_ = json.Unmarshal([]byte(template.Annotations[v1alpha1.AnnotationOrigin]), &record) // Stored wrote it.
	return record.Origin
}

// FromStored returns the pod into which a migration restores a snapshot. A gated one waits to be asked.
func FromStored(template *corev1.Pod, migration *v1alpha1.PodMigration, gated bool, avoid []string) *corev1.Pod {
	pod := template.DeepCopy()
	pod.Name, pod.OwnerReferences, pod.Status = migration.Spec.PodName, []metav1.OwnerReference{Owner(migration)}, corev1.PodStatus{}
	pod.Annotations[v1alpha1.AnnotationAwaitRestore] = migration.Name
	StoredOrigin(template).record(pod)
	if migration.Status.Ledger.ByDigest {
		PinImages(&pod.Spec, template)
	}
	if place(&pod.Spec, noNode, "", avoid); gated {
		pod.Spec.SchedulingGates = append(pod.Spec.SchedulingGates, suspension)
	}
	return pod
}

var suspension = corev1.PodSchedulingGate{Name: v1alpha1.SuspensionGate}

// Gated reports whether a suspended pod has yet to be asked to resume.
func Gated(pod *corev1.Pod) bool { return slices.Contains(pod.Spec.SchedulingGates, suspension) }

// Ungate asks it to.
func Ungate(pod *corev1.Pod) {
	pod.Spec.SchedulingGates = slices.DeleteFunc(pod.Spec.SchedulingGates, func(gate corev1.PodSchedulingGate) bool { return gate == suspension })
}
