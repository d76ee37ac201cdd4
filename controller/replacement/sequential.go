package replacement

import (
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// MakePlaceholder turns a replacement into a pod that can exist beside the source: one
// without its claims, its DNS name and an address of its choice. If crowded, it also loses the anti-affinity that
// sets the two against each other, and the labels by which the source's sees it.
func MakePlaceholder(pod *corev1.Pod, crowded bool) {
	// It is no member of the source's group either.
	delete(pod.Labels, v1alpha1.LabelLeaderGroup)
	for _, pin := range v1alpha1.AddressPins {
		delete(pod.Annotations, pin)
	}
	delete(pod.Annotations, "ovn.kubernetes.io/mac_address")
	pod.Spec.Subdomain, pod.Spec.SetHostnameAsFQDN = "", nil
	for i, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil {
			pod.Spec.Volumes[i].VolumeSource = corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}
		}
	}
	for container := range Containers(&pod.Spec) {
		container.VolumeDevices = nil
	}
	if !crowded {
		return
	}
	apart := pod.Spec.Affinity.PodAntiAffinity
	for _, term := range apart.RequiredDuringSchedulingIgnoredDuringExecution {
		for _, key := range SelectorKeys(term.LabelSelector) {
			delete(pod.Labels, key)
		}
	}
	apart.RequiredDuringSchedulingIgnoredDuringExecution = nil
}

// Template returns a sequential move's replacement, but for its node. With an origin it
// is one to restore into.
func Template(migration *v1alpha1.PodMigration, source *corev1.Pod, origin *Origin, keepName bool) *corev1.Pod {
	pod := Handoff(migration, source, "")
	if origin != nil {
		pod = Live(migration, source, *origin, nil)
		if migration.Status.Ledger.Addresses.Pinned && !v1alpha1.PinsAddress(source) {
			addresses, _ := json.Marshal(migration.Status.SourceIPs) // Strings always can be.
			pod.Annotations[v1alpha1.CalicoPin], pod.Annotations[v1alpha1.AnnotationKeptPin] = string(addresses), "true"
		}
	}
	if keepName {
		pod.Name, pod.GenerateName = source.Name, source.GenerateName
	}
	if origin != nil {
		origin.record(pod)
	}
	unplace(&pod.Spec, migration.Spec.TargetNode)
	pod.Spec.NodeName = ""
	return pod
}

// FromTemplate returns the pod for one try. Without a node it starts afresh, anywhere.
func FromTemplate(template *corev1.Pod, source, node string) *corev1.Pod {
	pod := template.DeepCopy()
	switch node {
	case "":
		delete(pod.Annotations, v1alpha1.AnnotationAwaitRestore)
		delete(pod.Annotations, v1alpha1.AnnotationFinished)
		delete(pod.Annotations, v1alpha1.AnnotationOrigin)
		removeGate(&pod.Spec)
	case source:
		// It goes back where it ran, which the scheduler would refuse once that is cordoned.
		pod.Spec.NodeName = source
	default:
		place(&pod.Spec, source, node, nil)
	}
	return pod
}

// Intruder returns a pod like the given one that the reservation should keep out.
func Intruder(like *corev1.Pod, reservation *v1alpha1.Reservation, owners []metav1.OwnerReference) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: like.Namespace, Name: reservation.PodName, GenerateName: namePrefix(like), Labels: like.Labels, Annotations: like.Annotations},
		Spec:       *like.Spec.DeepCopy(),
	}
	if i := slices.IndexFunc(owners, func(owner metav1.OwnerReference) bool { return owner.UID == reservation.OwnerUID }); i >= 0 {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: owners[i].APIVersion, Kind: owners[i].Kind, Name: owners[i].Name, UID: owners[i].UID}}
	}
	forgetAdmission(pod)
	return pod
}
