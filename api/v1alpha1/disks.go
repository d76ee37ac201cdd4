package v1alpha1

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// HeraldPatience covers one of a kubelet's reports of its volumes in use, which come every ten seconds.
const HeraldPatience = 12 * time.Second

// Disk is a CSI volume that Kubernetes attaches to no second node before the first has unmounted it.
type Disk struct {
	Claim string `json:"claim"`
	// Volume names the PersistentVolume.
	Volume string `json:"volume"`
	Driver string `json:"driver"`
	Handle string `json:"handle"`
	// OnePod means that it is ReadWriteOncePod.
	// +optional
	OnePod bool `json:"onePod,omitempty"`
}

// UniqueName is the one in a Node's status.
func (d Disk) UniqueName() corev1.UniqueVolumeName {
	return corev1.UniqueVolumeName("kubernetes.io/csi/" + d.Driver + "^" + d.Handle)
}

// Herald is the record of a pod that asks for the disks on the target, and runs nothing. A kubelet mounts a disk only
// after it has reported it in use, and with a herald it does so before the pause.
type Herald struct {
	// Pod is its name, for as long as it may exist.
	// +optional
	Pod string `json:"pod,omitempty"`
	// SentAt is when it was created, or refused.
	// +optional
	SentAt *metav1.MicroTime `json:"sentAt,omitempty"`
	// Awaited means that the source is not to pause yet.
	// +optional
	Awaited bool `json:"awaited,omitempty"`
	// Heard means that the target's kubelet has made that report.
	// +optional
	Heard bool `json:"heard,omitempty"`
}
