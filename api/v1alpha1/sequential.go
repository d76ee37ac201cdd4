package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// StoredCheckpoint says where the state of a pod is while no pod has it. Both
// nodes keep it until the migration has ended.
type StoredCheckpoint struct {
	// Attempt is the one that stored it. Each later one is a restore.
	Attempt int32 `json:"attempt"`
	// Node is the one that has it beside the source node, or the source node if no other has. It is empty if the store has.
	Node string `json:"node"`
}

// ReservationPolicy names the admission policy that enforces reservations.
const ReservationPolicy = "drover-reservation"

// Reservation is enforced by an admission policy, so it holds while the controller is down.
type Reservation struct {
	// PodName is a name that no other pod may be given.
	// +optional
	PodName string `json:"podName,omitempty"`
	// OwnerUID is a controller that may create no pod.
	// +optional
	OwnerUID types.UID `json:"ownerUID,omitempty"`
	// Until ends the reservation, if the migration has not ended before.
	// +optional
	Until *metav1.Time `json:"until,omitempty"`
}

// Sequence is the ledger's part for a pod that cannot exist beside its replacement.
type Sequence struct {
	// Why says so in words.
	// +optional
	Why string `json:"why,omitempty"`
	// KeepName means that the replacement has the old pod's name.
	// +optional
	KeepName bool `json:"keepName,omitempty"`
	// Template is the ControllerRevision that holds the replacement's spec.
	// +optional
	Template types.UID `json:"template,omitempty"`
	// Tries counts the replacements that were begun after the old pod's deletion.
	// +optional
	Tries int32 `json:"tries,omitempty"`
	// SourceTries counts those of them that were on the source node.
	// +optional
	SourceTries int32 `json:"sourceTries,omitempty"`
	// PreviousPod and PreviousPodUID are the last attempt's pod, which must go first.
	// +optional
	PreviousPod string `json:"previousPod,omitempty"`
	// +optional
	PreviousPodUID types.UID `json:"previousPodUID,omitempty"`
	// Setback is why an earlier try failed.
	// +optional
	Setback *Problem `json:"setback,omitempty"`
}

// AwaitsOldPodsEnd reports whether only that tells when a sequential move's replacement can have what the old pod had.
func (l *Ledger) AwaitsOldPodsEnd() bool {
	if l.SingleNodeVolume {
		return len(l.Disks) == 0 || l.Addresses.Pinned
	}
	return !l.Sequence.KeepName || l.Addresses.Pinned
}

// MaxMovesForRoom is how many moves an eviction or a drain makes of a pod that keeps losing its room.
const MaxMovesForRoom = 3

// BroughtBack reports whether a move has failed, and restored its pod where that had been.
func (s *PodMigrationStatus) BroughtBack() bool {
	return s.Phase == PhaseFailed && s.Checkpoint != nil && s.TargetNode == s.SourceNode
}

// LostItsRoom reports whether it has because another pod took the placeholder's room.
func (s *PodMigrationStatus) LostItsRoom() bool {
	return s.BroughtBack() && s.Reason == ReasonTargetFull
}
