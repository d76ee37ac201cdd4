// Package plan decides what the controller does next about a PodMigration. It
// does no I/O and reads no clock: a World goes in, and a Decision comes out.
package plan

import (
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
)

// Decision is the next status and the next action. The status must be stored
// first, and only over the version of the PodMigration that it was derived from.
type Decision struct {
	Status v1alpha1.PodMigrationStatus
	Action action.Action
	// Pod is what Propose, CreateReplacement, SendHerald, RecordTemplate and OpenSnapshot send.
	Pod *corev1.Pod
}

// Decide returns the next move. A migration that is not a dry run must have its finalizer.
func Decide(world observed.World) Decision {
	w := newWorkflows(world)
	w.Deadline.NoteProgress()
	w.heldCopy.noteDeletion()
	if w.Status.Delegates() {
		w.caller.follow()
		return w.decision()
	} else if w.standby.keepUp() || w.herald.tend() {
		return w.decision()
	}
	switch w.Status.Phase {
	case "":
		w.Attempts.Start()
	case v1alpha1.PhasePending:
		if w.Migration.Spec.FromSnapshot == "" {
			w.opening.pending()
		} else if w.resuming.begin() {
			w.sequential.nextTry(nil)
		}
	case v1alpha1.PhasePreflight:
		w.opening.preflight()
	case v1alpha1.PhaseQueued:
		w.opening.queued()
	case v1alpha1.PhaseScheduling:
		w.parking.scheduling()
	case v1alpha1.PhaseParking:
		w.parking.await()
	case v1alpha1.PhaseStandby:
		w.standby.watch()
	case v1alpha1.PhasePreparing:
		w.storing.prepare()
	case v1alpha1.PhaseCopying:
		if w.Stores() {
			w.storing.watch()
		} else {
			w.copying.watch()
		}
	case v1alpha1.PhaseSuspended:
		w.resuming.suspended()
	case v1alpha1.PhaseReplacing:
		w.sequential.replacing()
	case v1alpha1.PhaseRestoring:
		w.sequential.restoring()
	case v1alpha1.PhaseHandingOff:
		if w.Ledger.Order == v1alpha1.OrderSuccessor {
			w.successor.handOver()
		} else {
			w.handoff.prepare()
		}
	case v1alpha1.PhaseUndoing:
		w.undoing.proceed()
	case v1alpha1.PhaseFinishing:
		w.finishing.proceed()
	case v1alpha1.PhaseSucceeded:
		w.retirement.proceed()
	}
	return w.decision()
}
