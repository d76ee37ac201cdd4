package preflight

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
)

// Volumes returns what the pod's volumes rule out. bound holds the
// PersistentVolume of each of its claims, by the claim's name. singleNode describes
// a claim that keeps the pod and its replacement from running at once, if one does.
func Volumes(pod *corev1.Pod, bound map[string]*corev1.PersistentVolume, asked v1alpha1.Strategy) (_ []v1alpha1.Problem, singleNode string) {
	var found problems
	for _, volume := range pod.Spec.Volumes {
		switch {
		case volume.Ephemeral != nil && asked != v1alpha1.StrategyHandoff:
			found.addf(v1alpha1.ReasonUnsupportedVolume, "Ephemeral volume %s would arrive empty, which only strategy Handoff accepts", volume.Name)
		case volume.CSI != nil && !ptr.Deref(volume.CSI.ReadOnly, false) && changesThrough(pod, volume.Name) && asked != v1alpha1.StrategyHandoff:
			found.addf(v1alpha1.ReasonUnsupportedVolume, "Inline CSI volume %s is writable and could arrive empty, which only strategy Handoff accepts", volume.Name)
		case volume.GitRepo != nil && asked != v1alpha1.StrategyHandoff:
			found.addf(v1alpha1.ReasonUnsupportedVolume, "Volume %s would be a new clone of its repository, which only strategy Handoff accepts", volume.Name)
		case isInlineDisk(&volume.VolumeSource):
			found.addf(v1alpha1.ReasonUnsupportedVolume, "Volume %s is a disk that no claim manages", volume.Name)
		case volume.PersistentVolumeClaim != nil:
			claim := volume.PersistentVolumeClaim.ClaimName
			switch persistent := bound[claim]; {
			case persistent == nil:
				found.addf(v1alpha1.ReasonUnsupportedVolume, "Claim %s is missing, unbound or being deleted", claim)
			case manyNodes(persistent, volume.PersistentVolumeClaim):
			case persistent.Spec.Local != nil || persistent.Spec.HostPath != nil:
				found.addf(v1alpha1.ReasonUnsupportedVolume, "Claim %s keeps its data on node %s", claim, pod.Spec.NodeName)
			case allows(persistent, corev1.ReadWriteOncePod):
				singleNode = cmp.Or(singleNode, "Claim "+claim+" is ReadWriteOncePod")
			default:
				singleNode = cmp.Or(singleNode, "Claim "+claim+" is ReadWriteOnce")
			}
		case !isKnown(&volume.VolumeSource):
			found.addf(v1alpha1.ReasonUnsupportedVolume, "Volume %s is of a kind that Drover does not know", volume.Name)
		}
	}
	return found, singleNode
}

// OnePodAtATime reports whether no second pod with these volumes can even be scheduled.
func OnePodAtATime(bound map[string]*corev1.PersistentVolume) bool {
	for _, volume := range bound {
		if volume != nil && allows(volume, corev1.ReadWriteOncePod) {
			return true
		}
	}
	return false
}

func manyNodes(volume *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaimVolumeSource) bool {
	return allows(volume, corev1.ReadWriteMany) || allows(volume, corev1.ReadOnlyMany) && (claim.ReadOnly || len(volume.Spec.AccessModes) == 1)
}

func allows(volume *corev1.PersistentVolume, mode corev1.PersistentVolumeAccessMode) bool {
	return slices.Contains(volume.Spec.AccessModes, mode)
}

func isInlineDisk(source *corev1.VolumeSource) bool {
	return source.ISCSI != nil || source.FC != nil || source.RBD != nil || source.FlexVolume != nil ||
		source.AWSElasticBlockStore != nil || source.GCEPersistentDisk != nil || source.AzureDisk != nil ||
		source.Cinder != nil || source.VsphereVolume != nil || source.PortworxVolume != nil
}

// isKnown reports the kinds that are carried, made anew for each pod, shared by nodes or judged by name.
func isKnown(source *corev1.VolumeSource) bool {
	return source.EmptyDir != nil ||
		source.ConfigMap != nil || source.Secret != nil || source.DownwardAPI != nil || source.Projected != nil || source.Image != nil ||
		source.NFS != nil || source.CephFS != nil || source.Glusterfs != nil || source.AzureFile != nil ||
		source.HostPath != nil || source.Ephemeral != nil || source.CSI != nil || source.GitRepo != nil
}
