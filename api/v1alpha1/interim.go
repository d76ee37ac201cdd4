package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// A name is free only when its pod has gone, and a kubelet takes seconds to build the next. So a pod keeps its name by two
// short moves: into an interim pod on the target, and then, by a PodMigration of its own, into the pod with the name.
const (
	// AnnotationInterimPod, if "false", has a pod that keeps its name move sequentially instead.
	AnnotationInterimPod = "drover.dev/interim-pod"

	// AnnotationName is on an interim pod, whose downward API gives it in place of the pod's own.
	AnnotationName = "drover.dev/name"
)

// StepRenaming is the part of Finishing in which the program runs in an interim pod, and the old pod has gone.
const StepRenaming Step = "Renaming"

// Rename is the ledger's part for the move out of an interim pod.
type Rename struct {
	// To is the name, in the ledger of the PodMigration that makes that move. The rest is in the ledger of its owner.
	// +optional
	To string `json:"to,omitempty"`
	// Migration names the latest such PodMigration.
	// +optional
	Migration string `json:"migration,omitempty"`
	// Failures counts those that have failed.
	// +optional
	Failures int32 `json:"failures,omitempty"`
	// Setback is why the latest has, if it has.
	// +optional
	Setback *Problem `json:"setback,omitempty"`
	// Unbudgeted means that one was refused for spec.maxPause, which must not cost the pod its name.
	// +optional
	Unbudgeted bool `json:"unbudgeted,omitempty"`
	// GivenUp means that the interim pod stays.
	// +optional
	GivenUp bool `json:"givenUp,omitempty"`
	// FrozenMilliseconds and Connections are those of the one that worked.
	// +optional
	FrozenMilliseconds int64 `json:"frozenMilliseconds,omitempty"`
	// +optional
	Connections *ConnectionReport `json:"connections,omitempty"`
}

// Renames reports whether the migration is the second move of another, and so stays within one node.
func (m *PodMigration) Renames() bool {
	owner := metav1.GetControllerOfNoCopy(m)
	return owner != nil && owner.Kind == "PodMigration" && owner.APIVersion == GroupVersion.String()
}

// ViaInterim reports whether the attempt keeps the pod's name by way of an interim pod.
func (s *PodMigrationStatus) ViaInterim() bool {
	return s.Strategy == StrategyLive && s.Ledger.Sequence.KeepName && !s.Sequential
}

// AwaitsName reports whether the source node has no more part in the move, which is yet to give the pod its name.
func (s *PodMigrationStatus) AwaitsName() bool { return s.Ledger.Step == StepRenaming }

// LacksName reports whether a try at that has failed, so that it may take any time.
func (s *PodMigrationStatus) LacksName() bool { return s.AwaitsName() && s.Ledger.Rename.Failures > 0 }

// MaxRenames may fail before a pod does without its name, unless it is a StatefulSet's.
const MaxRenames = 4
