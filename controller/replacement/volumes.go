package replacement

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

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
