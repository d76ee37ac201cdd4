// Package preflight judges a pod's spec and the nodes. It does no I/O; the
// source node's agent judges the running processes.
package preflight

import (
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/controller/replacement"
)

// The controllers that Drover knows.
var (
	KindReplicaSet  = schema.GroupKind{Group: appsv1.GroupName, Kind: "ReplicaSet"}
	KindDeployment  = schema.GroupKind{Group: appsv1.GroupName, Kind: "Deployment"}
	KindJob         = schema.GroupKind{Group: batchv1.GroupName, Kind: "Job"}
	KindStatefulSet = schema.GroupKind{Group: appsv1.GroupName, Kind: "StatefulSet"}

	kindNode      = schema.GroupKind{Kind: "Node"}
	kindDaemonSet = schema.GroupKind{Group: appsv1.GroupName, Kind: "DaemonSet"}
	kindMigration = schema.GroupKind{Group: v1alpha1.GroupVersion.Group, Kind: "PodMigration"}
)

// Controller returns the controlling owner and its kind, which is empty if there is none.
func Controller(owners []metav1.OwnerReference) (metav1.OwnerReference, schema.GroupKind) {
	owner := metav1.GetControllerOfNoCopy(&metav1.ObjectMeta{OwnerReferences: owners})
	if owner == nil {
		return metav1.OwnerReference{}, schema.GroupKind{}
	}
	return *owner, schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind()
}

// Unknown reports whether the kind is that of a controller whose ways Drover does not know.
func Unknown(kind schema.GroupKind) bool {
	return !kind.Empty() && !slices.Contains([]schema.GroupKind{KindReplicaSet, KindJob, KindStatefulSet, kindDaemonSet, kindMigration, kindNode}, kind)
}

// OfItsNode reports whether the pod is a DaemonSet's or a static one.
func OfItsNode(pod *corev1.Pod) bool {
	_, kind := Controller(pod.OwnerReferences)
	return kind == kindDaemonSet || metav1.HasAnnotation(pod.ObjectMeta, corev1.MirrorPodAnnotationKey)
}

type problems []v1alpha1.Problem

func (p *problems) addf(reason v1alpha1.Reason, format string, args ...any) {
	*p = append(*p, *v1alpha1.Problemf(reason, format, args...))
}

// Movable returns what keeps the pod from moving in any way.
func Movable(pod *corev1.Pod) []v1alpha1.Problem {
	var found problems
	owner, kind := Controller(pod.OwnerReferences)
	switch {
	case metav1.HasAnnotation(pod.ObjectMeta, corev1.MirrorPodAnnotationKey):
		found.addf(v1alpha1.ReasonStaticPod, "Pod %s is a static pod of node %s", pod.Name, pod.Spec.NodeName)
	case kind == kindDaemonSet:
		found.addf(v1alpha1.ReasonDaemonSetPod, "Pod %s belongs to DaemonSet %s", pod.Name, owner.Name)
	case kind == kindMigration:
		found.addf(v1alpha1.ReasonAlreadyMigrating, "Pod %s is part of PodMigration %s", pod.Name, owner.Name)
	case kind == kindNode, Unknown(kind) && !allow.Of(pod.Annotations).Has(allow.UnknownOwner):
		found.addf(v1alpha1.ReasonUnsupportedOwner, "Pod %s belongs to %s %s", pod.Name, kind, owner.Name)
	}
	if state := notRunning(pod); state != "" {
		found.addf(v1alpha1.ReasonPodNotRunning, "Pod %s %s", pod.Name, state)
	}
	for _, annotation := range []string{v1alpha1.AnnotationHandoff, v1alpha1.AnnotationBeforeMove, v1alpha1.AnnotationAfterMove} {
		if text, ok := pod.Annotations[annotation]; ok {
			if _, err := v1alpha1.ParseHook(text); err != nil {
				found.addf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", annotation, err)
			}
		}
	}
	for _, annotation := range []string{v1alpha1.AnnotationKeepAddress, v1alpha1.AnnotationKeepLogs, v1alpha1.AnnotationInterimPod} {
		text, says := pod.Annotations[annotation]
		if _, err := v1alpha1.ParseSwitch(text); says && err != nil {
			found.addf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is %.40q, and must be true or false", annotation, text)
		}
	}
	if text, says := pod.Annotations[v1alpha1.AnnotationEngine]; says && !v1alpha1.Engine(text).OnStockRuntime() {
		found.addf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is %.40q, and must be %s or %s", v1alpha1.AnnotationEngine, text, v1alpha1.EngineRunc, v1alpha1.EngineKubelet)
	}
	if err := allow.Of(pod.Annotations).Validate(); err != nil {
		found.addf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", allow.Annotation, err)
	}
	if _, err := features.Absent(pod.Annotations); err != nil {
		found.addf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationEnable, err)
	}
	return found
}

// Starting says what a pod that is on a node, and will run there, waits for. Otherwise it is empty.
func Starting(pod *corev1.Pod) string {
	if pod.Spec.NodeName == "" || pod.DeletionTimestamp != nil || Finished(pod) || OfItsNode(pod) {
		return ""
	}
	return notRunning(pod)
}

func notRunning(pod *corev1.Pod) string {
	if pod.DeletionTimestamp != nil {
		return "is terminating"
	}
	if pod.Status.Phase != corev1.PodRunning {
		return "is " + string(pod.Status.Phase)
	}
	statuses := replacement.Statuses(pod)
	for _, container := range replacement.Running(pod) {
		if !slices.ContainsFunc(statuses, func(status corev1.ContainerStatus) bool {
			return status.Name == container.Name && status.State.Running != nil && (status.Started == nil || *status.Started)
		}) {
			return "has a container, " + container.Name + ", that has not started"
		}
	}
	return ""
}

// Live returns what in the pod's spec rules out a live move.
func Live(pod *corev1.Pod) []v1alpha1.Problem {
	var found problems
	spec := &pod.Spec
	for _, setting := range []struct {
		on     bool
		name   string
		reason v1alpha1.Reason
	}{
		{spec.HostNetwork, "hostNetwork", v1alpha1.ReasonHostNamespace},
		{spec.HostPID, "hostPID", v1alpha1.ReasonHostNamespace},
		{spec.HostIPC, "hostIPC", v1alpha1.ReasonHostNamespace},
		{spec.HostUsers != nil && !*spec.HostUsers, "hostUsers: false", v1alpha1.ReasonUnsupportedNamespace},
		{len(spec.ResourceClaims) > 0, "resourceClaims", v1alpha1.ReasonDevice},
	} {
		if setting.on {
			found.addf(setting.reason, "The pod sets %s", setting.name)
		}
	}
	for _, volume := range spec.Volumes {
		// The agents compare one that nothing changes.
		if volume.HostPath != nil && changesThrough(pod, volume.Name) {
			found.addf(v1alpha1.ReasonHostPath, "Volume %s is the node's %s, and is writable or follows the node's mounts", volume.Name, volume.HostPath.Path)
		}
	}
	for _, container := range replacement.Running(pod) {
		found.addContainer(&container, allow.Of(pod.Annotations).Has(allow.HostPort))
	}
	if hostname := replacement.Hostname(pod); strings.Contains(hostname, ".") {
		found.addf(v1alpha1.ReasonUnsupportedHostname, "The host name %s cannot be given to another pod", hostname)
	}
	return found
}

// changesThrough reports whether any container mounts a volume for writing, or with propagation.
func changesThrough(pod *corev1.Pod, volume string) bool {
	for container := range replacement.Containers(&pod.Spec) {
		if slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool {
			return m.Name == volume && (!m.ReadOnly || ptr.Deref(m.MountPropagation, corev1.MountPropagationNone) != corev1.MountPropagationNone)
		}) {
			return true
		}
	}
	return false
}

func (p *problems) addContainer(container *corev1.Container, hostPorts bool) {
	// An init container may be: the agents carry what it did to the pod, and compare the limits of the nodes.
	if context := container.SecurityContext; context != nil && context.Privileged != nil && *context.Privileged {
		p.addf(v1alpha1.ReasonDevice, "Container %s is privileged", container.Name)
	}
	for _, port := range container.Ports {
		if port.HostPort != 0 && !hostPorts {
			p.addf(v1alpha1.ReasonHostPort, "Container %s has host port %d", container.Name, port.HostPort)
		}
	}
	for _, device := range container.VolumeDevices {
		p.addf(v1alpha1.ReasonDevice, "Container %s has the block device %s", container.Name, device.DevicePath)
	}
	var extended []string
	for name := range container.Resources.Limits {
		if strings.Contains(string(name), "/") {
			extended = append(extended, string(name))
		}
	}
	if extended != nil {
		slices.Sort(extended)
		p.addf(v1alpha1.ReasonDevice, "Container %s uses %s", container.Name, strings.Join(extended, ", "))
	}
}
