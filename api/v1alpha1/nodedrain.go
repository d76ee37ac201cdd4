package v1alpha1

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// ConditionDrained is True on a Node that a NodeDrain has emptied: its pods are
	// gone, their volumes detached and their old addresses closed.
	ConditionDrained corev1.NodeConditionType = "Drained"

	// AnnotationCordoned marks a Node that a NodeDrain cordoned.
	AnnotationCordoned = "drover.dev/cordoned"

	// DrainFinalizer keeps a NodeDrain until it has let go of its node.
	DrainFinalizer = "drover.dev/drain"
)

// NodeDrain empties a node by moving its pods. Deleting it cancels it, and undoes its cordon. The annotation
// drover.dev/cancel does the same, also after its end, and keeps the record.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,shortName=nd
// +kubebuilder:subresource:status
// +kubebuilder:selectablefield:JSONPath=.spec.nodeName
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=.spec.nodeName
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=.status.phase
// +kubebuilder:printcolumn:name=Remaining,type=integer,JSONPath=.status.remaining
// +kubebuilder:printcolumn:name=Reason,type=string,JSONPath=.status.reason
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=.status.message,priority=1
type NodeDrain struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="the spec is immutable; create another NodeDrain"
	Spec NodeDrainSpec `json:"spec"`
	// +optional
	Status NodeDrainStatus `json:"status,omitzero"`
}

// Cancelled reports whether the drain has been asked to stop, and to lift its cordon.
func (d *NodeDrain) Cancelled() bool {
	return d.DeletionTimestamp != nil || d.Annotations[AnnotationCancel] == "true"
}

// Imminent reports whether the drain is under way or about to be, so that no pod should move to its node.
func (d *NodeDrain) Imminent(now time.Time) bool {
	const lookAhead = time.Hour
	start := d.Spec.StartTime
	return !d.Spec.DryRun && !d.Status.Phase.Final() && !d.Cancelled() && (start == nil || start.Sub(now) < lookAhead)
}

// NodeDrainList is a list of NodeDrains.
//
// +kubebuilder:object:root=true
type NodeDrainList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []NodeDrain `json:"items"`
}

// NodeDrainSpec says which pods are to leave which node, and when.
//
// +kubebuilder:validation:XValidation:rule="!has(self.startTime) || !has(self.deadline) || self.startTime < self.deadline",message="the deadline must be after the start time"
type NodeDrainSpec struct {
	// NodeName is the node to empty.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	NodeName string `json:"nodeName"`

	// Concurrency is how many pods move at once. The node's and the cluster's limits hold too.
	// +kubebuilder:default=4
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=100
	// +optional
	Concurrency int32 `json:"concurrency,omitempty"`

	// Fallback is for pods that cannot move live: Handoff (and evict if that fails
	// too), Evict, or None, which leaves them running. Auto is Handoff, but leaves a bare
	// pod or a Job's pod that has no handoff hook, unless force is set or the deadline nears.
	// +kubebuilder:default=Auto
	// +optional
	Fallback Fallback `json:"fallback,omitempty"`

	// Force lets a pod be evicted that no controller will recreate.
	// +optional
	Force bool `json:"force,omitempty"`

	// StartTime puts the drain off, and the cordon with it.
	// +optional
	StartTime *metav1.Time `json:"startTime,omitempty"`

	// After names a NodeDrain that must succeed before this one begins. Meanwhile no pod is moved to this node.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$`
	// +optional
	After string `json:"after,omitempty"`

	// WindowSeconds is how long after the start a move or an eviction may still begin.
	// +kubebuilder:validation:Minimum=1
	// +optional
	WindowSeconds int32 `json:"windowSeconds,omitempty"`

	// Deadline is when the node will be lost. Pods that have not moved are evicted
	// in time to end by then, as with force, unless they block evictions or fallback is None.
	// +optional
	Deadline *metav1.Time `json:"deadline,omitempty"`

	// PodSelector limits the drain to the pods that it matches.
	// +optional
	PodSelector *metav1.LabelSelector `json:"podSelector,omitempty"`

	// ResourceName limits the drain to the pods that request this resource, or claim a device of the DeviceClass of this name.
	// +optional
	ResourceName corev1.ResourceName `json:"resourceName,omitempty"`

	// Reason is for people. It is shown in events and in the Node's condition.
	// +kubebuilder:validation:MaxLength=256
	// +optional
	Reason string `json:"reason,omitempty"`

	// DryRun changes nothing. The status then has the outcome that each pod would have now.
	// +optional
	DryRun bool `json:"dryRun,omitempty"`

	// TTLSecondsAfterFinished is how long the NodeDrain stays as history. Its expiry leaves the cordon.
	// +kubebuilder:default=604800
	// +kubebuilder:validation:Minimum=0
	// +optional
	TTLSecondsAfterFinished *int32 `json:"ttlSecondsAfterFinished,omitempty"`
}

// Fallback is what a drain does with a pod that cannot move live.
// +kubebuilder:validation:Enum=Auto;Handoff;Evict;None
type Fallback string

// The fallbacks.
const (
	FallbackAuto    Fallback = "Auto"
	FallbackHandoff Fallback = "Handoff"
	FallbackEvict   Fallback = "Evict"
	FallbackNone    Fallback = "None"
)

// PhaseDraining is that of a NodeDrain between Pending, in which it waits for its
// start time or an earlier drain, and Succeeded or Failed.
const PhaseDraining Phase = "Draining"

// DrainReason is why a NodeDrain failed.
type DrainReason string

// The reasons of a NodeDrain.
const (
	DrainNodeNotFound    DrainReason = "NodeNotFound"
	DrainInvalidSelector DrainReason = "InvalidSelector"
	DrainUncordoned      DrainReason = "Uncordoned"
	DrainCancelled       DrainReason = "Cancelled"
	DrainEarlierFailed   DrainReason = "EarlierDrainFailed"
	DrainPodsRemain      DrainReason = "PodsRemain"
	DrainWindowClosed    DrainReason = "WindowClosed"
	DrainDeadlinePassed  DrainReason = "DeadlineExceeded"
)

// NodeDrainStatus is written by the controller.
type NodeDrainStatus struct {
	// Phase is Pending, Draining, Succeeded or Failed.
	// +optional
	Phase Phase `json:"phase,omitempty"`
	// +optional
	Reason DrainReason `json:"reason,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// Conditions are Finished and Succeeded, for kubectl wait.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Remaining counts the pods that have yet to leave.
	// +optional
	Remaining int32 `json:"remaining"`
	// Pods are in the order in which they are taken, unless a deadline leaves that to the queue.
	// +listType=atomic
	// +optional
	Pods []DrainedPod `json:"pods,omitempty"`
	// +optional
	StartTime *metav1.Time `json:"startTime,omitempty"`
	// +optional
	CompletionTime *metav1.Time `json:"completionTime,omitempty"`
}

// Outcome is what has become of a pod in a drain.
type Outcome string

const (
	// OutcomeWaiting means that it is not the pod's turn yet.
	OutcomeWaiting Outcome = "Waiting"
	// OutcomeMoving means that a PodMigration is under way.
	OutcomeMoving Outcome = "Moving"
	// OutcomeBlocked means that the pod stays, for the reason given.
	OutcomeBlocked Outcome = "Blocked"
	// OutcomeMoved means that it moved live.
	OutcomeMoved Outcome = "Moved"
	// OutcomeSuspended means that no node had room. It is in the store, and resumes when one has.
	OutcomeSuspended Outcome = "Suspended"
	// OutcomeHandedOff means that a replacement started afresh.
	OutcomeHandedOff Outcome = "HandedOff"
	// OutcomeEvicted means that it was evicted, and left to its controller.
	OutcomeEvicted Outcome = "Evicted"
	// OutcomeLost means that it was evicted, and no controller will recreate it.
	OutcomeLost Outcome = "Lost"
	// OutcomeDeleted means that something other than the drain ended it.
	OutcomeDeleted Outcome = "Deleted"
	// OutcomeSkipped is for the pods of DaemonSets, and static ones.
	OutcomeSkipped Outcome = "Skipped"
)

// DrainedPod is one pod's part in a drain.
type DrainedPod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is the pod's.
	UID     types.UID `json:"uid"`
	Outcome Outcome   `json:"outcome"`
	// Reason is why the pod did not move live, or what it waits for.
	// +optional
	Reason Reason `json:"reason,omitempty"`
	// +optional
	Message string `json:"message,omitempty"`
	// OnEviction is set in a dry run: the outcome that kubectl drain would have.
	// +optional
	OnEviction Outcome `json:"onEviction,omitempty"`
	// PredictedMilliseconds and Bytes are set in a dry run: the least pause of a live move, and what it would send.
	// +optional
	PredictedMilliseconds int64 `json:"predictedMilliseconds,omitempty"`
	// +optional
	Bytes int64 `json:"bytes,omitempty"`
	// Migration is the pod's latest PodMigration.
	// +optional
	Migration string `json:"migration,omitempty"`
	// Tries counts the PodMigrations that the drain made for it.
	// +optional
	Tries int32 `json:"tries,omitempty"`
	// +optional
	TargetNode string `json:"targetNode,omitempty"`
	// +optional
	TargetPod string `json:"targetPod,omitempty"`
	// +optional
	FrozenMilliseconds int64 `json:"frozenMilliseconds,omitempty"`
}
