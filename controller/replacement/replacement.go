// Package replacement derives a replacement pod from the pod that it replaces. It does no I/O.
package replacement

import (
	"cmp"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"drover.dev/drover/api/v1alpha1"
)

const suffixLength = 5

// HighestDeletionCost makes a ReplicaSet delete any other pod that is as ready first.
const HighestDeletionCost = "2147483647"

var suffixEncoding = base32.NewEncoding("0123456789abcdefghjkmnpqrstvwxyz")

// perPodAnnotations describe one pod, and would be false of its copy.
var perPodAnnotations = []string{
	v1alpha1.AnnotationAwaitRestore,
	v1alpha1.AnnotationFinished,
	v1alpha1.AnnotationOrigin,
	v1alpha1.AnnotationKeptHostname,
	v1alpha1.AnnotationKeptPin,
	v1alpha1.AnnotationResize,
	v1alpha1.AnnotationWithheld,
	v1alpha1.AnnotationStart,
	v1alpha1.AnnotationRoleCall,
	v1alpha1.AnnotationEvictionInProgress,
	"cni.projectcalico.org/containerID",
	"cni.projectcalico.org/podIP",
	"cni.projectcalico.org/podIPs",
	"k8s.ovn.org/pod-networks",
	"k8s.v1.cni.cncf.io/network-status",
	// Kube-OVN does nothing for a pod that has these.
	"ovn.kubernetes.io/allocated",
	"ovn.kubernetes.io/routed",
}

// Name returns the name of the current attempt's replacement. It is the same
// each time, so creating the replacement twice makes one pod.
func Name(migration *v1alpha1.PodMigration, source *corev1.Pod) string {
	if name := migration.Status.Ledger.Rename.To; name != "" {
		return name
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%d", migration.UID, migration.Status.Attempt))
	prefix := namePrefix(source)
	prefix = prefix[:min(len(prefix), validation.DNS1123LabelMaxLength-suffixLength)]
	return prefix + suffixEncoding.EncodeToString(sum[:])[:suffixLength]
}

// namePrefix travels from pod to pod as generateName, so that names do not grow.
func namePrefix(source *corev1.Pod) string {
	return cmp.Or(source.GenerateName, source.Name[:min(len(source.Name), validation.DNS1123LabelMaxLength)]+"-")
}

// Hostname returns the host name that the kubelet gave the pod.
func Hostname(pod *corev1.Pod) string {
	return cmp.Or(pod.Spec.Hostname, strings.TrimRight(pod.Name[:min(len(pod.Name), validation.DNS1123LabelMaxLength)], "-."))
}

// Owner returns the reference by which a migration controls a pod.
func Owner(migration *v1alpha1.PodMigration) metav1.OwnerReference {
	return metav1.OwnerReference{
		APIVersion: v1alpha1.GroupVersion.String(),
		Kind:       "PodMigration",
		Name:       migration.Name,
		UID:        migration.UID,
		Controller: new(true),
	}
}

// MadeFor reports whether the pod has the reference that Owner returns. Admission lets
// only the controller write that one, but anybody may put the UID under another kind. A standby's pods count as
// those of the migration that it carries out, too.
func MadeFor(pod *corev1.Pod, migration *v1alpha1.PodMigration) bool {
	owner, own := metav1.GetControllerOfNoCopy(pod), Owner(migration)
	return owner != nil && (owner.UID == own.UID || migration.Status.Delegates() && owner.Name == migration.Status.Standby) &&
		owner.Kind == own.Kind && owner.APIVersion == own.APIVersion
}

// Live returns the pod that the source's processes are restored into. It is
// never scheduled to the source's node or to one of those to avoid.
func Live(migration *v1alpha1.PodMigration, source *corev1.Pod, origin Origin, avoid []string) *corev1.Pod {
	pod := plainCopy(migration, source, avoid)
	pod.Spec.RuntimeClassName = new(v1alpha1.RuntimeClass)
	addGate(pod)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationAwaitRestore, migration.Name)
	if ended := Finished(source); len(ended) > 0 {
		pod.Annotations[v1alpha1.AnnotationFinished] = ended.String()
	}
	if hasHold(&source.Spec) {
		// The processes have the hold's mount, so they can be restored only where it is.
		addHold(&pod.Spec)
		pod.Annotations[v1alpha1.AnnotationStart] = Started
	}
	origin.record(pod)
	postponeShrinking(pod, source)
	if migration.Status.Ledger.ByDigest {
		PinImages(&pod.Spec, source)
	}
	if pod.Spec.Hostname == "" {
		pod.Spec.Hostname = Hostname(source)
		pod.Annotations[v1alpha1.AnnotationKeptHostname] = "true"
	}
	return pod
}

// Handoff returns the pod that starts afresh in the source's place. It is placed like Live's.
func Handoff(migration *v1alpha1.PodMigration, source *corev1.Pod, order v1alpha1.HandoffOrder, avoid ...string) *corev1.Pod {
	pod := plainCopy(migration, source, avoid)
	for container := range Containers(&pod.Spec) {
		container.Env = withoutEnv(container.Env, v1alpha1.EnvPredecessor)
	}
	switch order {
	case v1alpha1.OrderHook:
		addGate(pod)
		for container := range Containers(&pod.Spec) {
			// First, so that other variables can refer to it.
			container.Env = slices.Insert(container.Env, 0, corev1.EnvVar{Name: v1alpha1.EnvPredecessor, Value: source.Status.PodIP})
		}
	case v1alpha1.OrderStopFirst, v1alpha1.OrderRecreate:
		addHold(&pod.Spec)
	}
	return pod
}

// plainCopy returns the source as it was first asked for: without what the API
// server, the scheduler and earlier moves added.
func plainCopy(migration *v1alpha1.PodMigration, source *corev1.Pod, avoid []string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name:            Name(migration, source),
			GenerateName:    namePrefix(source),
			Namespace:       source.Namespace,
			Labels:          maps.Clone(source.Labels),
			Annotations:     maps.Clone(source.Annotations),
			OwnerReferences: []metav1.OwnerReference{Owner(migration)},
		},
		Spec: *source.Spec.DeepCopy(),
	}
	forgetOwn(pod)
	spec := &pod.Spec
	forgetAdmission(pod)
	if metav1.HasAnnotation(source.ObjectMeta, v1alpha1.AnnotationKeptHostname) {
		spec.Hostname = ""
	}
	if metav1.HasAnnotation(source.ObjectMeta, v1alpha1.AnnotationKeptPin) {
		delete(pod.Annotations, v1alpha1.CalicoPin)
	}
	removeGate(spec)
	removeHold(spec)
	if migration.Renames() {
		rename(pod, source, migration)
	} else {
		place(spec, source.Spec.NodeName, migration.Spec.TargetNode, avoid)
	}
	return pod
}

// forgetOwn drops the labels and annotations that would be false of a copy.
func forgetOwn(pod *corev1.Pod) {
	for _, key := range perPodAnnotations {
		delete(pod.Annotations, key)
	}
	delete(pod.Labels, v1alpha1.LabelLeader)
	pod.Spec.Tolerations = slices.DeleteFunc(pod.Spec.Tolerations, isWithdrawn)
}

// forgetAdmission drops what the API server and the scheduler added, and would refuse in a new pod.
func forgetAdmission(pod *corev1.Pod) {
	spec := &pod.Spec
	spec.NodeName = ""
	spec.EphemeralContainers = nil
	spec.Priority, spec.PreemptionPolicy, spec.Overhead = nil, nil, nil
	settleLabelKeys(pod)
}

func removeGate(spec *corev1.PodSpec) {
	spec.ReadinessGates = slices.DeleteFunc(spec.ReadinessGates, func(gate corev1.PodReadinessGate) bool {
		return gate.ConditionType == v1alpha1.ReadinessGate
	})
}

func addGate(pod *corev1.Pod) {
	pod.Spec.ReadinessGates = append(pod.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: v1alpha1.ReadinessGate})
}

func withoutEnv(env []corev1.EnvVar, name string) []corev1.EnvVar {
	return slices.DeleteFunc(env, func(variable corev1.EnvVar) bool { return variable.Name == name })
}
