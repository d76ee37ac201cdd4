package v1alpha1

// Retiring reports whether the replacement serves in the old pod's place, so
// that the old pod may end.
func (s *PodMigrationStatus) Retiring() bool {
	return s.Phase == PhaseFinishing && s.Ledger.Step != StepOpening && s.Ledger.Step != StepAdopting
}

// TakesDrainPlace reports whether the migration counts against its drain's concurrency. An old pod can take
// hours to end, and a replacement that no node takes must not hold up those that one would.
func (m *PodMigration) TakesDrainPlace() bool {
	return !m.Status.Phase.Final() && !m.Status.Retiring() && !m.Status.Ledger.Unplaced
}
