package e2e

import (
	corev1 "k8s.io/api/core/v1"

	. "drover.dev/drover/test/harness"
)

// fromBothRuntimes puts a pod on the stock runtime, so that it leaves each runtime in one of two moves.
func fromBothRuntimes(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.RuntimeClassName = nil
	return pod
}

// mountSubPath mounts a part of a volume in the first container.
func mountSubPath(pod *corev1.Pod, volume, subPath, at string) {
	first := &pod.Spec.Containers[0]
	first.VolumeMounts = append(first.VolumeMounts, corev1.VolumeMount{Name: volume, SubPath: subPath, MountPath: at})
}

func initScript(pod *corev1.Pod, text string) {
	pod.Spec.InitContainers = []corev1.Container{{Name: "init", Image: FilerImage, Command: Script(text).Command, VolumeMounts: pod.Spec.Containers[0].VolumeMounts[:2]}}
}

// mountSettings gives the pod /config and /secret, with the files key and sub/key.
func mountSettings(pod *corev1.Pod) {
	items := []corev1.KeyToPath{{Key: "key", Path: "key"}, {Key: "key", Path: "sub/key"}}
	Mount(pod, "config", corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "settings"}, Items: items}})
	Mount(pod, "secret", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "settings", Items: items}})
}
