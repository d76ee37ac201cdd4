package v1alpha1

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// AnnotationConditionProbe says, as "PORT/PATH", where the pod's node asks for its conditions.
	AnnotationConditionProbe = "drover.dev/condition-probe"
	// AnnotationProbePeriod is the time between two probes, such as "2s".
	AnnotationProbePeriod = "drover.dev/condition-probe-period"
	// AnnotationProbeTimeout is the time allowed for one.
	AnnotationProbeTimeout = "drover.dev/condition-probe-timeout"
	// AnnotationProbeFailureThreshold is how many in a row must fail to turn the conditions Unknown.
	AnnotationProbeFailureThreshold = "drover.dev/condition-probe-failure-threshold"

	// ProbeConditionPrefix begins the type of each condition that a probe sets.
	ProbeConditionPrefix = "probe.drover.dev/"
	// ConditionLeader is the one by which a pod claims to lead.
	ConditionLeader corev1.PodConditionType = ProbeConditionPrefix + "Leader"

	// LabelLeaderGroup names the group of a namespace's pods among which at most one leads.
	LabelLeaderGroup = "drover.dev/leader-group"
	// LabelLeader is "true" on that one. Only the controller sets it.
	LabelLeader = "drover.dev/leader"

	// AnnotationPromote says, as "PORT/PATH", where a member is asked to lead.
	AnnotationPromote = "drover.dev/promote"
	// AnnotationDemote says where it is asked to step down, and told whom to follow.
	AnnotationDemote = "drover.dev/demote"
	// AnnotationFailoverAfter is how long a leader may fail its probe, such as "10s".
	AnnotationFailoverAfter = "drover.dev/failover-after"

	// AnnotationRoleCall holds the RoleCall that the controller asks the pod's node to make.
	AnnotationRoleCall = "drover.dev/role-call"
	// ConditionRoleAnswer is that node's reply: True for 200, False for 409, and otherwise
	// Unknown. Its message begins with the call's ID. It is written with the next probe's result.
	ConditionRoleAnswer corev1.PodConditionType = "drover.dev/role-answer"
)

const roleCallVersion = 1

// RoleCall is a call to a pod's promote or demote hook.
//
// +kubebuilder:object:generate=false
type RoleCall struct {
	Version int `json:"version"`
	// PodUID keeps a copy of the pod's manifest from being called.
	PodUID types.UID `json:"podUID"`
	// Hook is AnnotationPromote or AnnotationDemote.
	Hook    string      `json:"hook"`
	Request RoleRequest `json:"request"`
	// Occasion tells a call from an earlier one with the same request.
	Occasion string `json:"occasion,omitempty"`
}

// RoleRequest is the body of the call.
//
// +kubebuilder:object:generate=false
type RoleRequest struct {
	Group string `json:"group"`
	Epoch int64  `json:"epoch"`
	// Leader is the pod to follow. A leader that is asked to step down is told of none.
	Leader *RolePeer `json:"leader,omitempty"`
	// Members are the group's other pods, in a call that asks to lead or to step down.
	Members []RolePeer `json:"members,omitempty"`
	// Deadline is when the answer to such a call no longer counts.
	Deadline *metav1.Time `json:"deadline,omitempty"`
}

// RolePeer is a member, as another is told of it.
type RolePeer struct {
	Name string `json:"name"`
	IP   string `json:"ip"`
}

// Encode returns the value of AnnotationRoleCall.
func (c RoleCall) Encode() string {
	c.Version = roleCallVersion
	text, _ := json.Marshal(c) // Strings, numbers and times always encode.
	return string(text)
}

// ID is what the answer to the call begins with.
func (c RoleCall) ID() string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(c.Encode()))) }

// RoleCallOf returns the call that the pod is to get, if any.
func RoleCallOf(pod *corev1.Pod) (call RoleCall, found bool) {
	err := json.Unmarshal([]byte(pod.Annotations[AnnotationRoleCall]), &call)
	return call, err == nil && call.Version == roleCallVersion && call.PodUID == pod.UID && (call.Hook == AnnotationPromote || call.Hook == AnnotationDemote)
}

// Answer returns the pod's answer to the call, or nil if it has none yet.
func (c RoleCall) Answer(pod *corev1.Pod) *corev1.PodCondition {
	if answer := PodCondition(pod, ConditionRoleAnswer); answer != nil && strings.HasPrefix(answer.Message, c.ID()) {
		return answer
	}
	return nil
}

// PodCondition returns the pod's condition of that type, or nil.
func PodCondition(pod *corev1.Pod, kind corev1.PodConditionType) *corev1.PodCondition {
	for i := range pod.Status.Conditions {
		if pod.Status.Conditions[i].Type == kind {
			return &pod.Status.Conditions[i]
		}
	}
	return nil
}

// PodHas reports whether the pod's condition of that type is True.
func PodHas(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	found := PodCondition(pod, kind)
	return found != nil && found.Status == corev1.ConditionTrue
}
