package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// HandoffOrder is the way in which a replacement takes over in a handoff.
type HandoffOrder string

const (
	// OrderStartFirst keeps the old pod until the replacement is ready.
	OrderStartFirst HandoffOrder = "StartFirst"
	// OrderStopFirst holds the replacement back until the old pod has stopped.
	OrderStopFirst HandoffOrder = "StopFirst"
	// OrderHook keeps the replacement out of service until the old pod's hook has answered 200.
	OrderHook HandoffOrder = "Hook"
	// OrderRecreate creates the replacement only when the old pod is gone.
	OrderRecreate HandoffOrder = "Recreate"
	// OrderSuccessor calls the hook of a deleted pod with the pod that its controller made.
	OrderSuccessor HandoffOrder = "Successor"
)

// Step is a part of a phase.
type Step string

// StepUnanswered is the part of Copying in which the source has committed and has not reached the target.
const StepUnanswered Step = "Unanswered"

// StepReserving is where the pod's place is reserved: at the end of a sequential move's first attempt, or before the copy to an interim pod.
const StepReserving Step = "Reserving"

// StepVacating is the part of Replacing in which the earlier pods go.
const StepVacating Step = "Vacating"

// The steps of Finishing, in order. An attempt skips those that do not apply to it. A live move may have succeeded
// during the last ones.
const (
	StepOpening  Step = "Opening"
	StepAdopting Step = "Adopting"
	StepLeaving  Step = "Leaving"
	StepRetiring Step = "Retiring"
	StepStarting Step = "Starting"
	StepCleaning Step = "Cleaning"
)

// Shelter says how far the migration has come in taking what the old pod owns, while that pod may be removed at any moment.
type Shelter string

// Some of it may be the migration's, or all of it is.
const (
	ShelterBegun Shelter = "Begun"
	ShelterDone  Shelter = "Done"
	// ShelterLoose means that the pod is its owners' again, and stays even if its node is declared off. So they need not be held back.
	ShelterLoose Shelter = "Loose"
	// ShelterTight is Done, for a pod that admission does not let become so.
	ShelterTight Shelter = "Tight"
)

// Ledger is the controller's own record. Nothing else should depend on it.
type Ledger struct {
	// Since is when the phase, or its step, began.
	// +optional
	Since metav1.MicroTime `json:"since,omitzero"`
	// QueuedSince is set while the migration waits for its turn.
	// +optional
	QueuedSince *metav1.MicroTime `json:"queuedSince,omitempty"`
	// QuotaHeldAt is about when another migration last had the room that a ResourceQuota leaves for the replacement.
	// +optional
	QuotaHeldAt *metav1.MicroTime `json:"quotaHeldAt,omitempty"`
	// ProgressAt is when the wait for a turn ended, or the source was seen to have reached SentBytes or Beats.
	// +optional
	ProgressAt *metav1.MicroTime `json:"progressAt,omitempty"`
	// +optional
	SentBytes int64 `json:"sentBytes,omitempty"`
	// Beats is what the source last reported of a long preflight.
	// +optional
	Beats int32 `json:"beats,omitempty"`
	// Unplaced means that the scheduler has found no node for the replacement.
	// +optional
	Unplaced bool `json:"unplaced,omitempty"`
	// Priority is the old pod's.
	// +optional
	Priority int32 `json:"priority,omitempty"`
	// Room is the node that a dry run has found for the pod.
	// +optional
	Room string `json:"room,omitempty"`
	// RestartWithheld means that the migration failed where a handoff would have been tried, had it been allowed.
	// +optional
	RestartWithheld bool `json:"restartWithheld,omitempty"`
	// +optional
	Step Step `json:"step,omitempty"`
	// +optional
	Order HandoffOrder `json:"order,omitempty"`
	// SingleNodeVolume means that the replacement cannot have its volumes until the old pod is gone.
	// +optional
	SingleNodeVolume bool `json:"singleNodeVolume,omitempty"`
	// Disks lists those volumes, if each of them is one.
	// +listType=atomic
	// +optional
	Disks []Disk `json:"disks,omitempty"`
	// +optional
	Herald Herald `json:"herald,omitzero"`
	// Faults counts the attempts of the present strategy that were undone.
	// +optional
	Faults int32 `json:"faults,omitempty"`
	// ByDigest means that a tag has moved, so that replacements ask for the digests of the old pod's images.
	// +optional
	ByDigest bool `json:"byDigest,omitempty"`
	// UndoneFrom is the phase that the attempt had reached when it was given up.
	// +optional
	UndoneFrom Phase `json:"undoneFrom,omitempty"`
	// Cause is why it was given up. Without one, it is merely planned anew.
	// +optional
	Cause *Problem `json:"cause,omitempty"`

	// Owners are the old pod's, and will be the replacement's.
	// +listType=atomic
	// +optional
	Owners []metav1.OwnerReference `json:"owners,omitempty"`
	// +optional
	Shelter Shelter `json:"shelter,omitempty"`
	// Labels are those taken off the old pod so that it leaves its Services.
	// +optional
	Labels map[string]string `json:"labels,omitempty"`
	// DeletionCost is the old pod's pod-deletion-cost annotation.
	// +optional
	DeletionCost string `json:"deletionCost,omitempty"`
	// DeletedByOther means that the old pod was seen deleted, and not by its agent for the commit.
	// +optional
	DeletedByOther bool `json:"deletedByOther,omitempty"`
	// SourceUnready means that the old pod's containers were not ready when it moved.
	// +optional
	SourceUnready bool `json:"sourceUnready,omitempty"`
	// SourceGated means that only a readiness gate kept the old pod from being ready.
	// +optional
	SourceGated bool `json:"sourceGated,omitempty"`
	// Addresses and APIClient are what the source has reported of the old pod.
	// +optional
	Addresses AddressPlan `json:"addresses,omitzero"`
	// +optional
	APIClient bool `json:"apiClient,omitempty"`
	// LeaderGroup is the old pod's.
	// +optional
	LeaderGroup string `json:"leaderGroup,omitempty"`
	// Restarts is the restart count of the pod whose memory matters: the old pod
	// in a live move, and the replacement once a handoff hook is called.
	// +optional
	Restarts int32 `json:"restarts,omitempty"`
	// ParkedRestarts is the replacement's restart count when it was parked.
	// +optional
	ParkedRestarts int32 `json:"parkedRestarts,omitempty"`
	// Budgets names the pod's PodDisruptionBudgets, once the attempt has its turn under them.
	// +listType=atomic
	// +optional
	Budgets []string `json:"budgets,omitempty"`
	// Sequence is the record of a sequential move.
	// +optional
	Sequence Sequence `json:"sequence,omitzero"`
	// Cramped means that the target has no room for an interim pod beside the replacement.
	// +optional
	Cramped bool `json:"cramped,omitempty"`
	// LacksOnlyNode means that a dry run has found nothing against a live move but the nodes.
	// +optional
	LacksOnlyNode bool `json:"lacksOnlyNode,omitempty"`
	// +optional
	Rename Rename `json:"rename,omitzero"`
	// +optional
	Storing Storing `json:"storing,omitzero"`
	// +optional
	Standby Standing `json:"standby,omitzero"`
}
