package preflight

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// Attachments is what the nodes can attach, and have. The zero value knows of no limit.
type Attachments struct {
	// drivers holds each node's.
	drivers map[string][]storagev1.CSINodeDriver
	// attached holds the names of the PersistentVolumes that each driver has on each node.
	attached map[nodeDriver]sets.Set[string]
}

type nodeDriver struct{ node, driver string }

// NewAttachments counts a volume that is being detached as gone.
func NewAttachments(nodes []storagev1.CSINode, attachments []storagev1.VolumeAttachment) Attachments {
	a := Attachments{drivers: map[string][]storagev1.CSINodeDriver{}, attached: map[nodeDriver]sets.Set[string]{}}
	for i := range nodes {
		a.drivers[nodes[i].Name] = nodes[i].Spec.Drivers
	}
	for i := range attachments {
		if attachment := &attachments[i]; attachment.DeletionTimestamp == nil {
			key := nodeDriver{attachment.Spec.NodeName, attachment.Spec.Attacher}
			if a.attached[key] == nil {
				a.attached[key] = sets.New[string]()
			}
			a.attached[key].Insert(ptr.Deref(attachment.Spec.Source.PersistentVolumeName, attachment.Name))
		}
	}
	return a
}

// unattachable returns why the named node cannot take the volumes. bound is as for Volumes.
func (c Cluster) unattachable(bound map[string]*corev1.PersistentVolume, name string) *v1alpha1.Problem {
	drivers, known := c.Attachments.drivers[name]
	added := map[string]int{}
	for _, claim := range slices.Sorted(maps.Keys(bound)) {
		persistent := bound[claim]
		if persistent == nil {
			continue
		}
		if volume.CheckNodeAffinity(persistent, c.Nodes[name].Labels) != nil {
			return v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "The node affinity of claim %s's volume rules out node %s", claim, name)
		}
		if persistent.Spec.CSI == nil || !known {
			continue
		}
		driver := persistent.Spec.CSI.Driver
		i := slices.IndexFunc(drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
		if i < 0 {
			return v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "Node %s lacks %s, the CSI driver of claim %s", name, driver, claim)
		}
		attached, allocatable := c.Attachments.attached[nodeDriver{name, driver}], drivers[i].Allocatable
		if attached.Has(persistent.Name) || allocatable == nil || allocatable.Count == nil {
			continue
		}
		if added[driver]++; len(attached)+added[driver] > int(*allocatable.Count) {
			return v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "Node %s cannot attach claim %s: it has %d volumes of %s, and its limit is %d",
				name, claim, len(attached), driver, *allocatable.Count)
		}
	}
	return nil
}

// SingleNodeClaims names the pod's claims that attach to one node at a time.
func SingleNodeClaims(pod *corev1.Pod, bound map[string]*corev1.PersistentVolume) (claims []string) {
	for _, v := range pod.Spec.Volumes {
		if claim := v.PersistentVolumeClaim; claim != nil && bound[claim.ClaimName] != nil && !manyNodes(bound[claim.ClaimName], claim) {
			claims = append(claims, claim.ClaimName)
		}
	}
	return claims
}

// Disks describes the pod's single-node claims, unless Kubernetes might let two nodes have one of them at once.
// It does so for a volume that needs no attachment, or has an access mode for many nodes.
func (a Attachments) Disks(pod *corev1.Pod, bound map[string]*corev1.PersistentVolume) (disks []v1alpha1.Disk) {
	for _, claim := range slices.Compact(slices.Sorted(slices.Values(SingleNodeClaims(pod, bound)))) {
		persistent := bound[claim]
		source, onePod := persistent.Spec.CSI, allows(persistent, corev1.ReadWriteOncePod)
		if source == nil || len(persistent.Spec.AccessModes) != 1 || !onePod && !allows(persistent, corev1.ReadWriteOnce) ||
			!a.attached[nodeDriver{pod.Spec.NodeName, source.Driver}].Has(persistent.Name) {
			return nil
		}
		disks = append(disks, v1alpha1.Disk{Claim: claim, Volume: persistent.Name, Driver: source.Driver, Handle: source.VolumeHandle, OnePod: onePod})
	}
	return disks
}

// Sharer returns a problem if one of the neighbours would keep one of those claims from following the pod, or take it.
func Sharer(pod *corev1.Pod, claims []string, neighbours []corev1.Pod) *v1alpha1.Problem {
	for _, other := range staying(pod, neighbours) {
		for _, v := range other.Spec.Volumes {
			if claim := v.PersistentVolumeClaim; claim != nil && slices.Contains(claims, claim.ClaimName) {
				return v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "Claim %s attaches to one node at a time, and pod %s uses it too", claim.ClaimName, other.Name)
			}
		}
	}
	return nil
}
