package v1alpha1

import "time"

const (
	// slowestPauseRate is in bytes a second. A pod's agent reports nothing from inside the pause.
	slowestPauseRate = 25 << 20
	// pullPatience multiplies the wait for a kubelet, which does not say how far an image has come.
	pullPatience = 5
)

// LastProgress is when the migration last took a step or sent more bytes.
func (s *PodMigrationStatus) LastProgress() time.Time {
	if at := s.Ledger.ProgressAt; at != nil && at.After(s.Ledger.Since.Time) {
		return at.Time
	}
	return s.Ledger.Since.Time
}

// StallsAt is when the migration counts as stalled without more progress, if usual is allowed for a step that shows its own.
func (s *PodMigrationStatus) StallsAt(usual time.Duration) time.Time {
	switch {
	case s.Phase == PhaseCopying:
		usual += time.Duration(s.CurrentSource().StagedBytes()/slowestPauseRate) * time.Second
	case s.Phase == PhaseParking && s.CurrentTarget().State == "", s.Phase == PhaseHandingOff && s.TargetNode != "" && s.HandoffPeerIP == "":
		usual *= pullPatience
	}
	return s.LastProgress().Add(usual)
}

// Evacuates reports whether the pod has to leave its node, so that an eviction or a drain waits for the migration.
func (m *PodMigration) Evacuates() bool {
	_, awaited := m.Annotations[AnnotationEvictedUID]
	return m.Spec.Evacuate || awaited
}

// Due returns when the pod is evicted whether it has moved or not, or else zero.
func (m *PodMigration) Due() time.Time {
	due, _ := time.Parse(time.RFC3339, m.Annotations[AnnotationEvictionDue])
	if deadline := m.Spec.Deadline; m.Spec.Evacuate && deadline != nil && (due.IsZero() || deadline.Time.Before(due)) {
		return deadline.Time
	}
	return due
}

// Retiring reports whether the replacement serves in the old pod's place, so
// that the old pod may end.
func (s *PodMigrationStatus) Retiring() bool {
	return s.Phase == PhaseFinishing && s.Ledger.Step != StepOpening && s.Ledger.Step != StepAdopting || s.Phase == PhaseSucceeded && !s.Over()
}

// TakesDrainPlace reports whether the migration counts against its drain's concurrency. An old pod can take
// hours to end, and a replacement that no node takes must not hold up those that one would.
func (m *PodMigration) TakesDrainPlace() bool {
	return !m.Status.Phase.Final() && !m.Status.Retiring() && !m.Status.InStore() && !m.Status.Ledger.Unplaced
}

// Forecast returns the least pause and the bytes of the live move that a dry run has found possible, or zeros.
func (s *PodMigrationStatus) Forecast() (milliseconds, bytes int64) {
	if s.Phase != PhaseSucceeded || s.Strategy != StrategyLive {
		return 0, 0
	}
	return s.CurrentSource().Pause.PredictedMilliseconds, s.CurrentSource().StagedBytes()
}
