package replacement

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// Herald returns the pod that the ledger's Herald names. It has what admission, and the way in which a disk is mounted, may
// depend on. Nothing selects it, and its command does not exist.
func Herald(migration *v1alpha1.PodMigration, source *corev1.Pod, record v1alpha1.Herald) *corev1.Pod {
	like := source.Spec.DeepCopy()
	first := like.Containers[0]
	container := corev1.Container{Name: "herald", Image: first.Image, Command: []string{"/drover-herald-runs-nothing"}, SecurityContext: first.SecurityContext, Resources: first.Resources}
	container.Resources.Claims = nil
	for _, amounts := range []corev1.ResourceList{container.Resources.Requests, container.Resources.Limits} {
		maps.DeleteFunc(amounts, func(name corev1.ResourceName, _ resource.Quantity) bool { return !isDivisible(name) })
	}
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: source.Namespace, Name: record.Pod, OwnerReferences: []metav1.OwnerReference{Owner(migration)}},
		Spec: corev1.PodSpec{
			NodeName: migration.Status.TargetNode, RestartPolicy: corev1.RestartPolicyNever, Tolerations: like.Tolerations, SecurityContext: like.SecurityContext,
			ServiceAccountName: like.ServiceAccountName, AutomountServiceAccountToken: new(false),
		},
	}
	devices := map[string]bool{}
	for _, volume := range like.Volumes {
		if claim := volume.PersistentVolumeClaim; claim != nil &&
			slices.ContainsFunc(migration.Status.Ledger.Disks, func(disk v1alpha1.Disk) bool { return disk.Claim == claim.ClaimName }) {
			pod.Spec.Volumes = append(pod.Spec.Volumes, volume)
		}
	}
	for other := range Containers(like) {
		for _, device := range other.VolumeDevices {
			devices[device.Name] = true
		}
	}
	// A kubelet passes over a volume that no container uses.
	for _, volume := range pod.Spec.Volumes {
		if path := "/disks/" + volume.Name; devices[volume.Name] {
			container.VolumeDevices = append(container.VolumeDevices, corev1.VolumeDevice{Name: volume.Name, DevicePath: path})
		} else {
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume.Name, MountPath: path})
		}
	}
	pod.Spec.Containers = []corev1.Container{container}
	Weightless(pod)
	return pod
}
