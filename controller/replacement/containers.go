package replacement

import (
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Containers yields the init containers and then the others.
func Containers(spec *corev1.PodSpec) iter.Seq[*corev1.Container] {
	return func(yield func(*corev1.Container) bool) {
		for _, list := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
	}
}

// LongRunning returns the containers that a live move carries: the sidecars and the main ones.
func LongRunning(spec *corev1.PodSpec) []corev1.Container {
	sidecars := slices.DeleteFunc(slices.Clone(spec.InitContainers), func(container corev1.Container) bool {
		return container.RestartPolicy == nil || *container.RestartPolicy != corev1.ContainerRestartPolicyAlways
	})
	return append(sidecars, spec.Containers...)
}

// Statuses returns the statuses of the init containers and of the others.
func Statuses(pod *corev1.Pod) []corev1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
}

// Restarts counts how often the pod's containers were restarted.
func Restarts(pod *corev1.Pod) (count int32) {
	for _, status := range Statuses(pod) {
		count += status.RestartCount
	}
	return count
}

// SharedMounts returns, by container name, where the pod can write to volumes that do not move with it.
func SharedMounts(pod *corev1.Pod) map[string][]string {
	mountPoints := map[string][]string{}
	for _, c := range LongRunning(&pod.Spec) {
		for _, m := range c.VolumeMounts {
			if !m.ReadOnly && slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == m.Name && isShared(&v.VolumeSource) }) {
				mountPoints[c.Name] = append(mountPoints[c.Name], m.MountPath)
			}
		}
	}
	return mountPoints
}

func isShared(v *corev1.VolumeSource) bool {
	return v.PersistentVolumeClaim != nil || v.NFS != nil || v.CephFS != nil || v.Glusterfs != nil || v.AzureFile != nil
}
