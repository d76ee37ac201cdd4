package v1alpha1

import (
	"crypto/sha256"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

// LeaderGroup is the controller's record of the pods with one value of the label
// drover.dev/leader-group. The controller creates it, and deletes it a day after its last pod.
//
// +kubebuilder:object:root=true
// +kubebuilder:printcolumn:name=Leader,type=string,JSONPath=.status.leader.name
// +kubebuilder:printcolumn:name=Epoch,type=integer,JSONPath=.status.epoch
// +kubebuilder:printcolumn:name=Asking,type=string,JSONPath=.status.call.pod.name
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=.metadata.creationTimestamp
type LeaderGroup struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +optional
	Status LeaderGroupStatus `json:"status,omitzero"`
}

// LeaderGroupList is a list of LeaderGroups.
//
// +kubebuilder:object:root=true
type LeaderGroupList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []LeaderGroup `json:"items"`
}

// LeaderGroupName returns the name of a group's LeaderGroup: the label's value, if an object can have that.
func LeaderGroupName(group string) string {
	if len(validation.IsDNS1123Subdomain(group)) == 0 {
		return group
	}
	return fmt.Sprintf("group-%.8x", sha256.Sum256([]byte(group)))
}

// LeaderGroupStatus is stored before any pod is labelled or called.
type LeaderGroupStatus struct {
	// Group is the label's value.
	Group string `json:"group"`
	// Epoch rises with each call to lead or to step down, and each leader that took the role itself.
	// +optional
	Epoch int64 `json:"epoch"`
	// +optional
	Leader *Member `json:"leader,omitempty"`
	// Since is when the leader began to fail, when the last member declined, or when the group was found or left empty.
	// +optional
	Since *metav1.MicroTime `json:"since,omitempty"`
	// Call is the one call to lead or to step down that is under way.
	// +optional
	Call *PendingCall `json:"call,omitempty"`
	// Passed names the members that were asked in this round, and did not take the role.
	// +listType=atomic
	// +optional
	Passed []string `json:"passed,omitempty"`
	// Former names the last leader, while there is none.
	// +optional
	Former string `json:"former,omitempty"`
	// Deposed names the members whose claim to lead counts for nothing until they have withdrawn it.
	// +listType=atomic
	// +optional
	Deposed []string `json:"deposed,omitempty"`
	// Rivals names the members that claim to lead beside the leader.
	// +listType=atomic
	// +optional
	Rivals []string `json:"rivals,omitempty"`
	// Switchover is the latest that a PodMigration asked for.
	// +optional
	Switchover *Switchover `json:"switchover,omitempty"`
}

// Member is a pod of a group.
type Member struct {
	Name string `json:"name"`
	// UID is the pod's.
	UID types.UID `json:"uid"`
}

// PendingCall holds all of a call but its epoch, so that a restarted controller makes the same one.
type PendingCall struct {
	Pod Member `json:"pod"`
	// +listType=atomic
	// +optional
	Members  []RolePeer  `json:"members,omitempty"`
	Deadline metav1.Time `json:"deadline"`
}

// Switchover is a planned change of leader.
type Switchover struct {
	// Migration is the UID of the PodMigration that asked for it.
	Migration types.UID `json:"migration"`
	// From is the leader that is to step down.
	From Member `json:"from"`
	// Phase is Pending, Succeeded or Failed.
	Phase Phase `json:"phase"`
	// +optional
	Message string `json:"message,omitempty"`
}
