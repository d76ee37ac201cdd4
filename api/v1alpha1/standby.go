package v1alpha1

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// AnnotationStandby asks for a standby: "warm", a period such as "10s", or "none".
const AnnotationStandby = "drover.dev/standby"

// PhaseStandby means that a parked replacement is fed with the running pod's changes, until a move or a failover needs it.
const PhaseStandby Phase = "Standby"

// StepEnlisted is the part of Standby in which the replacement has been readied for the pod's place.
const StepEnlisted Step = "Enlisted"

// StandbyMode is "warm", or the period of a standby's checkpoints, from 2s to 1h.
type StandbyMode string

const (
	// StandbyWarm has memory and files copied ahead, and takes no checkpoints.
	StandbyWarm StandbyMode = "warm"
	// StandbyNone lets a pod do without the one that its policy gives.
	StandbyNone StandbyMode = "none"

	shortestPeriod, longestPeriod = 2 * time.Second, time.Hour
)

// StandbyOf returns what the pod asks for, or nothing.
func StandbyOf(pod *corev1.Pod) (StandbyMode, error) {
	text, asks := pod.Annotations[AnnotationStandby]
	if word := strings.ToLower(strings.TrimSpace(text)); !asks || word == string(StandbyNone) {
		return "", nil
	} else if word == string(StandbyWarm) {
		return StandbyWarm, nil
	}
	period, err := DurationOr(pod, AnnotationStandby, 0, shortestPeriod, longestPeriod)
	if err != nil {
		return "", fmt.Errorf("%w, and neither warm nor none", err)
	}
	return StandbyMode(period.String()), nil
}

// Period is 0 if there are no checkpoints.
func (m StandbyMode) Period() time.Duration {
	period, _ := time.ParseDuration(string(m))
	return period
}

// StandbyName returns that of the PodMigration which keeps a pod's standby.
func StandbyName(pod *corev1.Pod) string { return MigrationName("standby", pod.Name, string(pod.UID)) }

// StandbyReport says how fresh a standby is.
type StandbyReport struct {
	// FedAt is when the latest round that is reported began. The standby has all that the pod had written by then.
	// +optional
	FedAt *metav1.Time `json:"fedAt,omitempty"`
	// CheckpointAt is when the pod was frozen for the checkpoint that the standby holds.
	// +optional
	CheckpointAt *metav1.Time `json:"checkpointAt,omitempty"`
	// PauseMilliseconds is how long it was frozen for that checkpoint.
	// +optional
	PauseMilliseconds int64 `json:"pauseMilliseconds,omitempty"`
	// Setback is why the latest try at a checkpoint failed, if it did. The one before still stands.
	// +optional
	Setback *Problem `json:"setback,omitempty"`
}

// Failover tells of a pod that went on from its standby's checkpoint.
type Failover struct {
	// CheckpointAt is when the pod was as it resumed.
	CheckpointAt metav1.Time `json:"checkpointAt"`
	// LostMilliseconds is the time from then until its node fell silent.
	LostMilliseconds int64 `json:"lostMilliseconds"`
}

// Standing is the ledger's part for a standby, and for a move of a pod that has one.
type Standing struct {
	// Copied is what the replacement was made from, in any live move.
	// +optional
	Copied *Copied `json:"copied,omitempty"`
	// Call is set once the standby carries out another PodMigration.
	// +optional
	Call *StandbyCall `json:"call,omitempty"`
	// Dismissal asks the source's agent to give the standby up. Only a source that lives can do without the checkpoint.
	// +optional
	Dismissal *Problem `json:"dismissal,omitempty"`
	// InDoubtSince is when the pod's node was found not ready. From then on the migration may own what the pod did, and a Job's pod itself.
	// +optional
	InDoubtSince *metav1.MicroTime `json:"inDoubtSince,omitempty"`
	// Tolerated is how long the pod would have stayed on that node. The standby has it stay until it is declared off.
	// +optional
	Tolerated TolerationLimits `json:"tolerated,omitempty"`
	// FailingOver means that the source node has been declared out of service.
	// +optional
	FailingOver bool `json:"failingOver,omitempty"`

	// Calls means that this move asks the standby in status.standby to carry it out. Otherwise that has to make way.
	// +optional
	Calls bool `json:"calls,omitempty"`
	// Withdrawal is why it no longer wants that.
	// +optional
	Withdrawal *Problem `json:"withdrawal,omitempty"`
}

// TolerationLimits has a pod's tolerationSeconds by taint.
type TolerationLimits map[string]int64

var (
	// DoubtTaints are those of a node that is not ready.
	DoubtTaints = []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable}
	// LossTaints also has that of one which is declared off.
	LossTaints = append(slices.Clone(DoubtTaints), corev1.TaintNodeOutOfService)
)

// Copied has sums of a pod as it once was.
type Copied struct {
	// Essence covers all that a standby cannot follow.
	Essence string `json:"essence"`
	// Spec covers that part of it, which no copy can follow.
	// +optional
	Spec string `json:"spec,omitempty"`
	// +optional
	Labels map[string]string `json:"labels,omitempty"`
	// +optional
	Annotations map[string]string `json:"annotations,omitempty"`
}

// StandbyCall is a PodMigration that a standby carries out.
type StandbyCall struct {
	Name  string    `json:"name"`
	UID   types.UID `json:"uid"`
	Terms Terms     `json:"terms"`
}

// StandsBy reports whether the migration keeps a standby that nothing needs yet.
func (m *PodMigration) StandsBy() bool {
	record := &m.Status.Ledger.Standby
	return m.Spec.Standby != "" && record.Call == nil && !record.FailingOver
}

// Shelters reports whether the migration has a checkpoint of that pod, whose node is in doubt. To end the pod would give that up.
func (m *PodMigration) Shelters(pod types.UID) bool {
	return m.Status.SourcePodUID == pod && m.Status.Ledger.Standby.InDoubtSince != nil && (m.Status.Phase == PhaseStandby || m.Status.Phase == PhaseCopying)
}

// Delegates reports whether a standby has the attempt. The status then repeats that one's, and asks nothing of any agent.
func (s *PodMigrationStatus) Delegates() bool { return s.Standby != "" && s.Ledger.Standby.Calls }

// Auxiliary reports whether the migration does the work of another, which stands for it.
func (m *PodMigration) Auxiliary() bool { return m.Renames() || m.Status.Ledger.Standby.Call != nil }

// Counts reports whether the migration is one for lists, histories and metrics: no dry run, and not auxiliary.
func (m *PodMigration) Counts() bool { return !m.Spec.DryRun && !m.Auxiliary() }

// PublicName is that of the migration which was asked for.
func (m *PodMigration) PublicName() string {
	if call := m.Status.Ledger.Standby.Call; call != nil {
		return call.Name
	}
	return m.Name
}

// Replaceable reports whether a standby has ended for a cause that the next need not meet.
func (m *PodMigration) Replaceable() bool {
	return slices.Contains([]Reason{
		ReasonStandbyDismissed, ReasonCancelled, ReasonPodStopped, ReasonPodNotFound, ReasonPodMoved, ReasonReplacementLost, ReasonAgentRestarted, ReasonContainerFinished,
	}, m.Status.Reason)
}
