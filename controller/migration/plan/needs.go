package plan

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
)

// Forecasts reports whether the next decision may end a dry run, and so needs World.Room.
func Forecasts(m *v1alpha1.PodMigration) bool {
	return m.Spec.DryRun && (m.Status.Phase == v1alpha1.PhasePending && m.Status.Strategy == v1alpha1.StrategyHandoff ||
		m.Status.Phase == v1alpha1.PhasePreflight && m.Status.CurrentSource().State == v1alpha1.SourceChecked)
}

// SeeksSecondRoom reports whether the next decision needs World.SecondRoom.
func SeeksSecondRoom(world observed.World) bool {
	status := &world.Migration.Status
	return status.ViaInterim() && status.Phase == v1alpha1.PhaseScheduling && world.Replacement != nil && world.Replacement.Spec.NodeName != ""
}

// AwaitsReservation reports whether the next decision needs World.Unreserved.
func AwaitsReservation(status *v1alpha1.PodMigrationStatus) bool {
	return status.Reservation != nil && (status.Ledger.Step == v1alpha1.StepReserving || status.Ledger.Step == v1alpha1.StepAdopting && !status.Sequential)
}

// LooksAtVolumes reports whether the next decision may be a sequential move's last before
// the old pod's deletion, and so needs World.Placement and the survey of the volumes.
func LooksAtVolumes(status *v1alpha1.PodMigrationStatus) bool {
	return status.Sequential && status.Snapshot == "" && status.Ledger.Step != v1alpha1.StepReserving &&
		(status.Phase == v1alpha1.PhaseHandingOff || status.Phase == v1alpha1.PhaseCopying && status.CurrentSource().State == v1alpha1.SourceStored)
}

// Rest returns how long a migration can do without a decision while neither it nor its pods change, or 0 if not for long.
func Rest(status *v1alpha1.PodMigrationStatus) time.Duration {
	if status.Phase == v1alpha1.PhaseStandby && status.Deadline == nil && status.Ledger.Standby.InDoubtSince == nil {
		return standbyTick
	} else if status.Phase != v1alpha1.PhaseSuspended || status.Ledger.Step != "" {
		return 0
	} else if delay, again := resumeDelay(status.Ledger.Storing); again {
		return delay / 2
	}
	return restingTick
}
