package replacement

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// The hold lets a pod be scheduled and its images pulled, on any runtime, while
// no container starts: each mounts a subpath named by AnnotationStart, and the
// kubelet creates no container while that is empty. A scheduling gate would
// prove no room before the old pod is stopped, and a ReplicaSet or Job would
// drop the gated pod in favour of a spare of its own.
const (
	holdVolume = "drover-start"
	holdEnv    = "DROVER_START"
	holdPath   = "/.drover-start"
)

// Started is the value of AnnotationStart that ends the hold.
const Started = "true"

func addHold(spec *corev1.PodSpec) {
	spec.Volumes = append(spec.Volumes, corev1.Volume{
		Name:         holdVolume,
		VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}},
	})
	for container := range Containers(spec) {
		container.Env = append(container.Env, corev1.EnvVar{Name: holdEnv, ValueFrom: &corev1.EnvVarSource{
			FieldRef: &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.annotations['" + v1alpha1.AnnotationStart + "']"},
		}})
		container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{
			Name: holdVolume, MountPath: holdPath, SubPathExpr: "$(" + holdEnv + ")", ReadOnly: true,
		})
	}
}

func removeHold(spec *corev1.PodSpec) {
	spec.Volumes = slices.DeleteFunc(spec.Volumes, func(volume corev1.Volume) bool { return volume.Name == holdVolume })
	for container := range Containers(spec) {
		container.Env = withoutEnv(container.Env, holdEnv)
		container.VolumeMounts = slices.DeleteFunc(container.VolumeMounts, func(mount corev1.VolumeMount) bool {
			return mount.Name == holdVolume
		})
	}
}

func hasHold(spec *corev1.PodSpec) bool {
	return slices.ContainsFunc(spec.Volumes, func(volume corev1.Volume) bool { return volume.Name == holdVolume })
}

// AtHold reports whether the hold is all that keeps a container from being created.
func AtHold(status corev1.ContainerStatus) bool {
	waiting := status.State.Waiting
	return waiting != nil && waiting.Reason == "CreateContainerConfigError" && strings.Contains(waiting.Message, holdEnv)
}
