package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// SnapshotFinalizer keeps a PodSnapshot until the store has let go of it.
const SnapshotFinalizer = "drover.dev/snapshot"

// PodSnapshot is a pod's state in the store. A PodMigration with spec.store makes it, and only the controller
// writes it. Deleting it frees what no other snapshot needs, once no PodMigration uses it.
//
// +kubebuilder:object:root=true
// +kubebuilder:selectablefield:JSONPath=.spec.podName
// +kubebuilder:selectablefield:JSONPath=.spec.podUID
// +kubebuilder:printcolumn:name=Pod,type=string,JSONPath=.spec.podName
// +kubebuilder:printcolumn:name=Ready,type=boolean,JSONPath=.status.ready
// +kubebuilder:printcolumn:name=Suspension,type=boolean,JSONPath=.spec.suspension
// +kubebuilder:printcolumn:name=Bytes,type=integer,JSONPath=.status.bytes
// +kubebuilder:printcolumn:name=Uploaded,type=integer,JSONPath=.status.uploadedBytes
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type PodSnapshot struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="the spec is immutable"
	Spec PodSnapshotSpec `json:"spec"`
	// +optional
	Status PodSnapshotStatus `json:"status,omitzero"`
}

// PodSnapshotList is a list of PodSnapshots.
//
// +kubebuilder:object:root=true
type PodSnapshotList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []PodSnapshot `json:"items"`
}

// PodSnapshotSpec says whose state it is, and what a restore of it needs.
type PodSnapshotSpec struct {
	// ID names it in the store. Its key follows from this, the namespace and the pod.
	ID types.UID `json:"id"`
	// PodName is that of the pod that was stored.
	PodName string `json:"podName"`
	// PodUID is that pod's.
	PodUID types.UID `json:"podUID"`
	// ControllerUID is that of the pod's controller, if it had one.
	// +optional
	ControllerUID types.UID `json:"controllerUID,omitempty"`
	// Node is where the pod ran.
	Node string `json:"node"`
	// Suspension means that the pod was ended. The snapshot is deleted when that resumes.
	// +optional
	Suspension bool `json:"suspension,omitempty"`
	// Needs is what a node must have in order to restore it.
	Needs SnapshotNeeds `json:"needs"`
}

// SnapshotNeeds is what a MigrationNode and the source's report said when a pod was stored.
type SnapshotNeeds struct {
	Architecture  string `json:"architecture"`
	PageSize      int32  `json:"pageSize"`
	CgroupVersion int32  `json:"cgroupVersion"`
	// +optional
	SecurityModule SecurityModule `json:"securityModule,omitempty"`
	MemoryBytes    int64          `json:"memoryBytes"`
	FileBytes      int64          `json:"fileBytes"`
	// +kubebuilder:validation:MaxItems=16
	// +listType=atomic
	// +optional
	Reliances []Reliance `json:"reliances,omitempty"`
}

// PodSnapshotStatus says how far it has come.
type PodSnapshotStatus struct {
	// Ready means that it is whole, and can be restored.
	// +optional
	Ready bool `json:"ready,omitempty"`
	// Bytes is the size of the pod's state, before compression.
	// +optional
	Bytes int64 `json:"bytes,omitempty"`
	// UploadedBytes is what this snapshot has added to the store.
	// +optional
	UploadedBytes int64 `json:"uploadedBytes,omitempty"`
	// Template is the UID of the ControllerRevision that holds the pod's spec.
	// +optional
	Template types.UID `json:"template,omitempty"`
}
