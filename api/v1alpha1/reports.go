package v1alpha1

// SourceState is where the source node stands in one attempt.
type SourceState string

const (
	// SourceChecked means that preflight found nothing in the way.
	SourceChecked SourceState = "Checked"
	// SourceRefused means that preflight, or the handoff hook, said no. It is final.
	SourceRefused SourceState = "Refused"
	// SourceCopying means that state is being sent.
	SourceCopying SourceState = "Copying"
	// SourceCommitted means that the source recorded "go" and stays frozen until
	// it learns the target's answer.
	SourceCommitted SourceState = "Committed"
	// SourceStored means that both nodes have the checkpoint of a sequential move on
	// disk, or that the source has one of a pod that it deleted for a commit which failed.
	// The source stays frozen until the controller takes it or gives it up.
	SourceStored SourceState = "Stored"
	// SourceSnapshotted means that the store has the pod's state, and that the pod runs on. It is final.
	SourceSnapshotted SourceState = "Snapshotted"
	// SourceMoved means that the target has resumed the pod. It is final.
	SourceMoved SourceState = "Moved"
	// SourceUndone means that the target will never resume the pod, and the
	// source was thawed. It is final.
	SourceUndone SourceState = "Undone"
	// SourceHandedOver means that the handoff hook answered 200. It is final.
	SourceHandedOver SourceState = "HandedOver"
)

// SourceReport is the source agent's part of a PodMigration. A final state is never
// taken back, so a report that was held up on its way cannot replace a later one.
//
// +kubebuilder:validation:XValidation:rule="self.attempt != oldSelf.attempt || !(oldSelf.state in ['Refused', 'Moved', 'Undone', 'HandedOver', 'Snapshotted']) || self.state == oldSelf.state && (self.?cleanedUp.orValue(false) || !oldSelf.?cleanedUp.orValue(false))",message="a final report cannot be taken back"
// +kubebuilder:validation:XValidation:rule="self.attempt != oldSelf.attempt || size(oldSelf.state) == 0 || size(self.state) > 0",message="preflight cannot begin again"
type SourceReport struct {
	// Attempt is the attempt that this report is about.
	Attempt int32 `json:"attempt"`
	// State is empty during preflight.
	State SourceState `json:"state"`
	// Beats grows every few seconds while a long preflight gets on, or waits for others that do.
	// +optional
	Beats int32 `json:"beats,omitempty"`
	// Queued means that preflight waits for those of other pods.
	// +optional
	Queued bool `json:"queued,omitempty"`
	// Problems says why the state is Refused or Undone, the weightiest first. With Committed
	// it asks the target to abort, and with Stored it says why the target did.
	// +kubebuilder:validation:MaxItems=16
	// +listType=atomic
	// +optional
	Problems []Problem `json:"problems,omitempty"`
	// +optional
	Engine Engine `json:"engine,omitempty"`
	// Reliances are the features that the target must have, each with what needs it.
	// +kubebuilder:validation:MaxItems=16
	// +listType=atomic
	// +optional
	Reliances []Reliance `json:"reliances,omitempty"`
	// Addresses says which of the pod's addresses go on working.
	// +optional
	Addresses AddressPlan `json:"addresses,omitzero"`
	// APIClient means that the pod calls the API server, and so may have cached its token.
	// +optional
	APIClient bool `json:"apiClient,omitempty"`
	// SELinuxLabels means that the runtime has given the pod labels, as it must for the replacement.
	// +optional
	SELinuxLabels bool `json:"seLinuxLabels,omitempty"`
	// Images holds the image ID of each running container, by container name, and
	// of each image volume, by "CONTAINER at MOUNTPATH". A host path has a digest there.
	// +optional
	Images map[string]string `json:"images,omitempty"`
	// HookMounts holds a digest of each of the node's files and folders that a runtime hook has mounted, by its path there.
	// +optional
	HookMounts map[string]string `json:"hookMounts,omitempty"`
	// MemoryBytes is the memory that preflight found to move.
	// +optional
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
	// FileBytes is the file content that preflight found to move.
	// +optional
	FileBytes int64 `json:"fileBytes,omitempty"`
	// SentBytes is what has been sent so far.
	// +optional
	SentBytes int64 `json:"sentBytes,omitempty"`
	// FrozenSentBytes is the part of SentBytes that was sent inside the pause.
	// +optional
	FrozenSentBytes int64 `json:"frozenSentBytes,omitempty"`
	// UploadedBytes is what has gone to the snapshot store. SentBytes then counts the copy to the node's own disk too.
	// +optional
	UploadedBytes int64 `json:"uploadedBytes,omitempty"`
	// EndedSessions counts the execs, attaches and ephemeral containers that were ended for the move.
	// +optional
	EndedSessions int32 `json:"endedSessions,omitempty"`
	// Rounds counts the finished pre-copy rounds.
	// +optional
	Rounds int32 `json:"rounds,omitempty"`
	// Resumptions counts the streams and calls that were taken up again, within
	// this attempt, after a broken connection or a corrupt chunk.
	// +optional
	Resumptions int32 `json:"resumptions,omitempty"`
	// +optional
	FrozenMilliseconds int64 `json:"frozenMilliseconds,omitempty"`
	// +optional
	Pause PauseReport `json:"pause,omitzero"`
	// +optional
	Connections *ConnectionReport `json:"connections,omitempty"`
	// +optional
	Standby StandbyReport `json:"standby,omitzero"`
	// CleanedUp means that nothing of a live attempt is left on the node.
	// +optional
	CleanedUp bool `json:"cleanedUp,omitempty"`
}

// StagedBytes is the space that the pod is expected to take on its target.
func (r SourceReport) StagedBytes() int64 { return r.MemoryBytes + r.FileBytes }

// TargetState is where the target node stands in one attempt.
type TargetState string

const (
	// TargetAwaitingSpace means that other migrations hold the staging space that this one needs.
	TargetAwaitingSpace TargetState = "AwaitingSpace"
	// TargetParked means that the replacement is built and waits for its state.
	TargetParked TargetState = "Parked"
	// TargetHeld means that the node has had a whole, frozen copy for seconds, and no word from the source.
	TargetHeld TargetState = "Held"
	// TargetStored means that the node has the checkpoint of a sequential move on disk.
	TargetStored TargetState = "Stored"
	// TargetResumed means that the program runs in the replacement. It is final.
	TargetResumed TargetState = "Resumed"
	// TargetAborted means that the program will never run in the replacement. It is final.
	TargetAborted TargetState = "Aborted"
)

// TargetReport is the target agent's part of a PodMigration. A final state is never taken back.
//
// +kubebuilder:validation:XValidation:rule="self.attempt != oldSelf.attempt || !(oldSelf.state in ['Resumed', 'Aborted']) || self.state == oldSelf.state && (self.?cleanedUp.orValue(false) || !oldSelf.?cleanedUp.orValue(false))",message="a final report cannot be taken back"
// +kubebuilder:validation:XValidation:rule="self.attempt != oldSelf.attempt || oldSelf.state != 'Parked' || self.state != 'AwaitingSpace'",message="a report of Parked cannot be taken back"
// +kubebuilder:validation:XValidation:rule="self.attempt != oldSelf.attempt || oldSelf.state != 'Held' || !(self.state in ['AwaitingSpace', 'Parked'])",message="a report of Held cannot be taken back"
type TargetReport struct {
	// Attempt is the attempt that this report is about.
	Attempt int32       `json:"attempt"`
	State   TargetState `json:"state"`
	// Problem says why the state is Aborted, or what the pod lost after it resumed.
	// +optional
	Problem *Problem `json:"problem,omitempty"`
	// FrozenMilliseconds and Connections are set after a restore from a stored
	// checkpoint, or after Held, of which the source may hear nothing.
	// +optional
	FrozenMilliseconds int64 `json:"frozenMilliseconds,omitempty"`
	// +optional
	Connections *ConnectionReport `json:"connections,omitempty"`
	// LoadMilliseconds is how long the resumed program ran before it had all its
	// memory. Until then, the first touch of a page may wait for it.
	// +optional
	LoadMilliseconds int64 `json:"loadMilliseconds,omitempty"`
	// Failover is set if the pod's state is that of a standby's checkpoint.
	// +optional
	Failover *Failover `json:"failover,omitempty"`
	// CleanedUp means that no staged state is left on the node.
	// +optional
	CleanedUp bool `json:"cleanedUp,omitempty"`
}

// HostContent begins the entry of a host path in SourceReport.Images.
const HostContent = "host:"
