package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// PodMigration moves one pod to another node. Deleting it before the commit
// cancels the move, and so does the annotation drover.dev/cancel, which keeps the record.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:shortName=pm
// +kubebuilder:subresource:status
// +kubebuilder:subresource:scale:specpath=.spec.scale,statuspath=.status.scale
// +kubebuilder:selectablefield:JSONPath=.spec.podName
// +kubebuilder:selectablefield:JSONPath=.status.phase
// +kubebuilder:selectablefield:JSONPath=.status.sourceNode
// +kubebuilder:selectablefield:JSONPath=.status.targetNode
// +kubebuilder:printcolumn:name=Pod,type=string,JSONPath=.spec.podName
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=.status.phase
// +kubebuilder:printcolumn:name=Strategy,type=string,JSONPath=.status.strategy
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.status.targetNode
// +kubebuilder:printcolumn:name=New-Pod,type=string,JSONPath=.status.targetPod
// +kubebuilder:printcolumn:name=Bytes,type=integer,JSONPath=.status.source.sentBytes
// +kubebuilder:printcolumn:name=Pause-ms,type=integer,JSONPath=.status.frozenMilliseconds
// +kubebuilder:printcolumn:name=Reason,type=string,JSONPath=.status.reason
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Engine,type=string,JSONPath=.status.engine,priority=1
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=.status.message,priority=1
type PodMigration struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="the spec is immutable; create another PodMigration"
	Spec PodMigrationSpec `json:"spec"`
	// +optional
	Status PodMigrationStatus `json:"status,omitzero"`
}

// PodMigrationList is a list of PodMigrations.
//
// +kubebuilder:object:root=true
type PodMigrationList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []PodMigration `json:"items"`
}

// PodMigrationSpec says what to move, where and how.
//
// +kubebuilder:validation:XValidation:rule="!(self.?afterDeletion.orValue(false) && self.?dryRun.orValue(false))",message="a handoff after a deletion cannot be a dry run"
// +kubebuilder:validation:XValidation:rule="!(has(self.store) && self.store in ['Snapshot', 'Suspend'] || has(self.fromSnapshot)) || !has(self.targetNode) && self.?strategy.orValue('Auto') != 'Handoff' && !self.?afterDeletion.orValue(false)",message="a pod that goes to the store or comes from it has no targetNode, and no handoff"
// +kubebuilder:validation:XValidation:rule="!has(self.fromSnapshot) || !has(self.store) && !self.?dryRun.orValue(false)",message="fromSnapshot excludes store and dryRun"
// +kubebuilder:validation:XValidation:rule="!has(self.standby) || !has(self.targetNode) && !has(self.strategy) && !has(self.store) && !has(self.fromSnapshot) && !has(self.keepName) && !has(self.deadline) && !self.?dryRun.orValue(false) && !self.?afterDeletion.orValue(false) && !self.?evacuate.orValue(false)",message="a standby takes its settings from its pod"
type PodMigrationSpec struct {
	// PodName is the pod to move, in the PodMigration's namespace.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	PodName string `json:"podName"`

	// TargetNode is where to move it. Without one, the scheduler picks.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	// +optional
	TargetNode string `json:"targetNode,omitempty"`

	Terms `json:",inline"`

	// AllowRestart lets Auto hand off a bare pod or a Job's pod that has no handoff
	// hook, which loses its memory and files. An eviction sets it.
	// +optional
	AllowRestart bool `json:"allowRestart,omitempty"`

	// Evacuate says that the pod has to leave its node, as for an eviction or a drain. The
	// migration goes before others, and timeoutSeconds counts from its last progress.
	// +optional
	Evacuate bool `json:"evacuate,omitempty"`

	// TimeoutSeconds is the time allowed to reach the commit. A migration that
	// falls back to a handoff is allowed as much again. Time spent waiting for
	// its turn does not count, except for a disruption budget or a step-down.
	// +kubebuilder:default=600
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=86400
	// +optional
	TimeoutSeconds int32 `json:"timeoutSeconds,omitempty"`

	// Deadline is a time by which the commit must be reached, whatever
	// timeoutSeconds allows. Waiting for a turn and a handoff do not put it off.
	// +optional
	Deadline *metav1.Time `json:"deadline,omitempty"`

	// KeepName gives the replacement the pod's own name, at the price of a second
	// pause or a longer one. By default a pod without a controller does, unless its annotation
	// drover.dev/keep-name is "false". The pod of a StatefulSet or of an unknown controller
	// always does. Any other gets a new name if it is handed off through its hook.
	// +optional
	KeepName *bool `json:"keepName,omitempty"`

	// CoolDownSeconds makes a pod that arrived by a move wait until it has stayed
	// that long, unless its node is being drained.
	// +kubebuilder:validation:Minimum=0
	// +optional
	CoolDownSeconds int32 `json:"coolDownSeconds,omitempty"`

	// StepDown has a pod that leads its group give the role to another member
	// before a live move too, as it does before a handoff. Both need its hook drover.dev/demote.
	// +optional
	StepDown bool `json:"stepDown,omitempty"`

	// AfterDeletion is for a pod that is being deleted. Its handoff hook is called
	// with the successor that its own controller creates, and no pod is changed.
	// +optional
	AfterDeletion bool `json:"afterDeletion,omitempty"`

	// Store is Snapshot (store the pod and let it run), Suspend (store it and end it, until it is
	// resumed) or SuspendIfNoRoom (move it, or else suspend it until a node has room).
	// +optional
	Store StoreMode `json:"store,omitempty"`

	// FromSnapshot names a PodSnapshot to restore in the pod's place. The pod's present state is given up.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	// +optional
	FromSnapshot string `json:"fromSnapshot,omitempty"`

	// Standby is set by the pod's node, in the PodMigration that keeps the standby which the pod asks for.
	// +kubebuilder:validation:MaxLength=32
	// +optional
	Standby StandbyMode `json:"standby,omitempty"`

	// DryRun stops after preflight. The status then says what would be done,
	// and no pod is touched or created.
	// +optional
	DryRun bool `json:"dryRun,omitempty"`

	// Scale is always 0. A PodMigration owns the replacement for a while, and a
	// PodDisruptionBudget can only sync if the owner of each pod has a scale.
	// +kubebuilder:default=0
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=0
	// +optional
	Scale int32 `json:"scale"`
}

// Strategy is a way to move a pod.
// +kubebuilder:validation:Enum=Auto;Live;Handoff
type Strategy string

// The strategies.
const (
	StrategyAuto    Strategy = "Auto"
	StrategyLive    Strategy = "Live"
	StrategyHandoff Strategy = "Handoff"
)

// Engine is a way to capture a pod's processes.
type Engine string

const (
	// EngineCRIU captures pods that run on the Drover shim, with pre-copy.
	EngineCRIU Engine = "CRIU"
	// EngineRunc does the same for pods on the stock runtime.
	EngineRunc Engine = "Runc"
	// EngineKubelet captures those through the kubelet checkpoint API, if their AnnotationEngine asks for it.
	EngineKubelet Engine = "Kubelet"
)

// OnStockRuntime reports whether no shim can fence the old pod, which is therefore deleted for the commit.
func (e Engine) OnStockRuntime() bool { return e == EngineRunc || e == EngineKubelet }

// Phase is how far a migration has come. More may be added; only the two final
// ones are fixed.
type Phase string

const (
	// PhasePending means that the controller is planning the next attempt, which asks nothing of the agents yet.
	PhasePending Phase = "Pending"
	// PhasePreflight means that the pod and the nodes are being inspected.
	PhasePreflight Phase = "Preflight"
	// PhaseQueued means that the move waits for its turn. The pod is untouched.
	PhaseQueued Phase = "Queued"
	// PhasePreparing means that a snapshot is being set up. It takes the place of Scheduling and Parking.
	PhasePreparing Phase = "Preparing"
	// PhaseSuspended means that the pod's state is in the store, and that a pod without a node has its place.
	PhaseSuspended Phase = "Suspended"
	// PhaseScheduling means that the replacement is being created and placed.
	PhaseScheduling Phase = "Scheduling"
	// PhaseParking means that the kubelet is building the replacement, which runs nothing yet.
	PhaseParking Phase = "Parking"
	// PhaseCopying means that the agents are moving the pod's state. It ends with the pause.
	PhaseCopying Phase = "Copying"
	// PhaseReplacing means that the old pod is being deleted, and the one that takes
	// its place built. Only a sequential move has it.
	PhaseReplacing Phase = "Replacing"
	// PhaseRestoring means that a sequential move's checkpoint is being restored.
	PhaseRestoring Phase = "Restoring"
	// PhaseHandingOff means that a replacement is starting afresh and taking over.
	PhaseHandingOff Phase = "HandingOff"
	// PhaseFinishing means that the replacement has taken over and the old pod is being retired.
	PhaseFinishing Phase = "Finishing"
	// PhaseUndoing means that the attempt was given up and its traces are being removed.
	PhaseUndoing Phase = "Undoing"
	// PhaseSucceeded is final. The old pod of a live move may still be retiring.
	PhaseSucceeded Phase = "Succeeded"
	// PhaseFailed is final.
	PhaseFailed Phase = "Failed"
)

// Final reports whether the outcome is known.
func (p Phase) Final() bool { return p == PhaseSucceeded || p == PhaseFailed }

// PodMigrationStatus is written by the controller, except for Source and
// Target, which belong to the two nodes' agents.
type PodMigrationStatus struct {
	// +optional
	Phase Phase `json:"phase,omitempty"`
	// Strategy is what was done, or is being tried: Live or Handoff.
	// +optional
	Strategy Strategy `json:"strategy,omitempty"`
	// Engine is what captured the pod in a live move: CRIU, Runc or Kubelet.
	// +optional
	Engine Engine `json:"engine,omitempty"`
	// Sequential means that the pod cannot exist beside its replacement, so that
	// it is deleted before that is created.
	// +optional
	Sequential bool `json:"sequential,omitempty"`
	// Workload is what the pod belongs to.
	// +optional
	Workload *Workload `json:"workload,omitempty"`
	// Policy is the MigrationPolicy that selected the pod, as it was then.
	// +optional
	Policy *AppliedPolicy `json:"policy,omitempty"`
	// Standby names the PodMigration of the pod's standby, which carries this one out or makes way for it.
	// +optional
	Standby string `json:"standby,omitempty"`
	// Failover is set if the pod went on from its standby's checkpoint, and so lost some time.
	// +optional
	Failover *Failover `json:"failover,omitempty"`
	// Reason is why the migration failed, why it was not live, or why it waits for its turn.
	// +optional
	Reason Reason `json:"reason,omitempty"`
	// Message says what is awaited or how it ended, with any cause and what to do about it.
	// +optional
	Message string `json:"message,omitempty"`
	// Problems lists up to 32 that made the migration fail, or kept it from being
	// live. Reason names the first, except during a wait.
	// +listType=atomic
	// +optional
	Problems []Problem `json:"problems,omitempty"`
	// Conditions are for kubectl wait: Succeeded, and Finished, which also waits for the old pod to retire.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`

	// OnEviction is set by a dry run that names no target: what kubectl drain would do to
	// the pod. It is Moved, Suspended, HandedOff, Evicted, Lost, Blocked or Skipped, as in a NodeDrain.
	// +optional
	OnEviction Outcome `json:"onEviction,omitempty"`

	// SourceNode is where the pod ran.
	// +optional
	SourceNode string `json:"sourceNode,omitempty"`
	// SourcePodUID is the old pod's.
	// +optional
	SourcePodUID types.UID `json:"sourcePodUID,omitempty"`
	// TargetNode is where the replacement was placed.
	// +optional
	TargetNode string `json:"targetNode,omitempty"`
	// TargetPod is the replacement's name.
	// +optional
	TargetPod string `json:"targetPod,omitempty"`
	// TargetPodUID is the replacement's.
	// +optional
	TargetPodUID types.UID `json:"targetPodUID,omitempty"`

	// SourceIPs and TargetIPs are the two pods' addresses. Other nodes let only
	// connections with the first be switched, and only to the second.
	// +listType=atomic
	// +optional
	SourceIPs []string `json:"sourceIPs,omitempty"`
	// +listType=atomic
	// +optional
	TargetIPs []string `json:"targetIPs,omitempty"`
	// Connections says what became of the pod's connections in a live move.
	// +optional
	Connections *ConnectionReport `json:"connections,omitempty"`

	// FrozenMilliseconds is how long the program ran nowhere. If it paused twice to keep its name, it is the longer time.
	// +optional
	FrozenMilliseconds int64 `json:"frozenMilliseconds,omitempty"`
	// StartTime is when the controller took the migration up.
	// +optional
	StartTime *metav1.Time `json:"startTime,omitempty"`
	// Deadline is when the migration is given up if it has not committed. It does
	// not hold while the migration waits for its turn, and is put off by that wait.
	// +optional
	Deadline *metav1.Time `json:"deadline,omitempty"`
	// CompletionTime is when it ended. It expires counting from then.
	// +optional
	CompletionTime *metav1.Time `json:"completionTime,omitempty"`

	// Attempt counts from 1. Each attempt has one strategy and at most one
	// replacement, and the next begins only when it can no longer commit.
	// +optional
	Attempt int32 `json:"attempt,omitempty"`
	// HandoffPeerIP, once set, asks the source node to call the pod's handoff
	// hook with the replacement, which has this address.
	// +optional
	HandoffPeerIP string `json:"handoffPeerIP,omitempty"`
	// TargetOutOfService means that this attempt's target node was deleted, or
	// tainted out-of-service. A committed source may then thaw.
	// +optional
	TargetOutOfService bool `json:"targetOutOfService,omitempty"`

	// HeldCopy is Resume or Discard: what the target is to do with a whole copy of the
	// pod if the source says nothing. Until it is set, the target keeps that copy.
	// +optional
	HeldCopy HeldCopyOrder `json:"heldCopy,omitempty"`

	// Checkpoint is set once a sequential live move can be undone only by a restore.
	// +optional
	Checkpoint *StoredCheckpoint `json:"checkpoint,omitempty"`
	// Snapshot names the PodSnapshot that is written or restored.
	// +optional
	Snapshot string `json:"snapshot,omitempty"`
	// StoreAccess is for the node that writes or restores the snapshot in this attempt.
	// +optional
	StoreAccess *StoreAccess `json:"storeAccess,omitempty"`
	// Reservation keeps others from creating a pod in the moving one's place.
	// +optional
	Reservation *Reservation `json:"reservation,omitempty"`

	// Ledger is what the controller needs to carry on after a restart.
	// +optional
	Ledger Ledger `json:"ledger,omitzero"`

	// +optional
	Source *SourceReport `json:"source,omitempty"`
	// +optional
	Target *TargetReport `json:"target,omitempty"`

	// Scale is always 0; see spec.scale.
	// +optional
	Scale int32 `json:"scale,omitempty"`
}

// Over reports whether nothing more will happen: the outcome is known, and the old pod has retired.
func (s *PodMigrationStatus) Over() bool { return s.Phase.Final() && s.Ledger.Step == "" }

// Moving reports whether the migration is a real one that is not over, and no mere standby.
func (m *PodMigration) Moving() bool { return !m.Spec.DryRun && !m.Status.Over() && !m.StandsBy() }

// Cancelled reports whether the migration has been asked to stop.
func (m *PodMigration) Cancelled() bool {
	return m.DeletionTimestamp != nil || m.Annotations[AnnotationCancel] == "true"
}

// CurrentSource returns the source's report on the current attempt, or an empty one.
func (s *PodMigrationStatus) CurrentSource() SourceReport {
	if s.Source == nil || s.Source.Attempt != s.Attempt {
		return SourceReport{}
	}
	return *s.Source
}

// CurrentTarget returns the target's report on the current attempt, or an empty one.
func (s *PodMigrationStatus) CurrentTarget() TargetReport {
	if s.Target == nil || s.Target.Attempt != s.Attempt {
		return TargetReport{}
	}
	return *s.Target
}
