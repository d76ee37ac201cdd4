package orders

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// pickupPatience is how long a pod's SIGTERM waits for a controller that may be down.
const pickupPatience = 3 * time.Second

// HandsOffOnDeletion reports whether the pod is being deleted, has a hook, and may get a
// successor while it still runs. One that a migration retires has had its call.
func HandsOffOnDeletion(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	return pod.DeletionTimestamp != nil && pod.Status.Phase == corev1.PodRunning && metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationHandoff) &&
		owner != nil && owner.Kind != "PodMigration" && owner.Kind != "StatefulSet" && owner.Kind != "DaemonSet" && owner.Kind != "Node"
}

// MayStop reports whether the deleted pod of a handoff has nothing more to wait for.
func MayStop(m *v1alpha1.PodMigration, now time.Time) bool {
	return m.Status.Phase.Final() || m.Status.CurrentSource().State != "" || m.Status.Phase == "" && now.Sub(m.CreationTimestamp.Time) > pickupPatience
}
