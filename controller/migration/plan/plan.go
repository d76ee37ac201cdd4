// Package plan decides what the controller does next about a PodMigration. It
// does no I/O and reads no clock: a World goes in, and a Decision comes out.
package plan

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/controller/replacement"

	corev1 "k8s.io/api/core/v1"

	policyv1 "k8s.io/api/policy/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const (
	// maxAttempts bounds the attempts of each strategy that may end in a fault.
	maxAttempts = 3
	// patience bounds each wait that a dead node or agent could make endless.
	patience = 30 * time.Second
)

// World is what was observed.
type World struct {
	Now       time.Time
	Migration *v1alpha1.PodMigration
	// Source and Replacement are nil if they do not exist. A pod that merely has
	// the name of one does not count.
	Source, Replacement *corev1.Pod
	Cluster             preflight.Cluster
	// Survey is needed in the Pending phase only.
	Survey Survey
	// Wait is what keeps the migration at a gate of the queue, if anything does.
	Wait *v1alpha1.Problem
	// StallsAt is when that wait counts as stalled, by the progress of those that it is for.
	StallsAt time.Time
	// Room is needed where Forecasts says so.
	Room preflight.Room
	// Budgets are the PodDisruptionBudgets that select the old pod.
	Budgets    []policyv1.PodDisruptionBudget
	Leadership Leadership
	// Placement is needed until the attempt's replacement has a node.
	Placement preflight.Placement
	// Unreserved means that the API server does not enforce the status's reservation yet.
	// It is needed where AwaitsReservation says so.
	Unreserved bool
	// Previous is the pod of a sequential move's last attempt, and Template what
	// the next is made from. They are needed in the Replacing phase.
	Previous, Template *corev1.Pod
	// SecondRoom means that the interim pod's node would take another such pod. It is needed where SeeksSecondRoom or Forecasts says so.
	SecondRoom bool
	Renaming   Renaming
	// HasStore means that the controller has a snapshot store.
	HasStore bool
	// Snapshot is the one that the status names, if that exists. Template is then its own, in any phase that restores it.
	Snapshot *v1alpha1.PodSnapshot
	// Policy is the one that selects the pod now. It is needed at the start, and by a standby.
	Policy *v1alpha1.AppliedPolicy
	// Standby is the PodMigration of the pod's standby, if that has begun. It is needed in Pending, and while the status delegates to it.
	Standby *v1alpha1.PodMigration
	// Caller is, for a standby, the migration that names it in status.standby.
	Caller *v1alpha1.PodMigration
	// Twin names another pod that may be running the snapshot's program.
	Twin string
}

// Survey is what was looked up in order to plan an attempt.
type Survey struct {
	// Rival names another PodMigration that is moving the pod.
	Rival string
	// Forerunner names the one that brought the pod, if its old pod is still retiring.
	Forerunner string
	// Volumes holds the PersistentVolume of each of the pod's claims, by claim name.
	Volumes map[string]*corev1.PersistentVolume
	// Sharer is set if another pod uses one of them that attaches to one node at a time.
	Sharer *v1alpha1.Problem
	// Dependent is set if the pod owns something that a live move could not keep.
	Dependent *v1alpha1.Problem
	// Recreate means that the pod is of a Deployment with the Recreate strategy.
	Recreate bool
	// Rollout names a revision that the pod's StatefulSet is about to give it.
	Rollout string
	// Successor is the pod that a deleted pod's controller has made in its place.
	Successor *corev1.Pod
	// Workload is needed at the start.
	Workload *v1alpha1.Workload
	// Moved is the last move of a pod that has left under another name.
	Moved *v1alpha1.PodMigration
	// First is the migration that has asked for this one, to take its pod's name back.
	First *v1alpha1.PodMigration
}

// Decision is the next status and the next action. The status must be stored
// first, and only over the version of the PodMigration that it was derived from.
type Decision struct {
	Status v1alpha1.PodMigrationStatus
	Action Action
	// Pod is what Propose, CreateReplacement, RecordTemplate and OpenSnapshot send.
	Pod *corev1.Pod
}

// Action is something done to the pods. Each can be repeated.
type Action string

const (
	// None waits for the world to change.
	None Action = ""
	// Propose creates the replacement as a dry run.
	Propose Action = "Propose"
	// CreateReplacement creates it.
	CreateReplacement Action = "CreateReplacement"
	// DeleteReplacement deletes a replacement that can no longer take over.
	DeleteReplacement Action = "DeleteReplacement"
	// WithholdLabels hides a replacement that has its node from those who would take it for the pod.
	WithholdLabels Action = "WithholdLabels"
	// OpenGate gives the replacement its labels back, and opens its readiness gate.
	OpenGate Action = "OpenGate"
	// SwapOwners takes the old pod from its owners and gives them the replacement.
	SwapOwners Action = "SwapOwners"
	// LeaveServices takes the ledger's labels off the old pod.
	LeaveServices Action = "LeaveServices"
	// FindServices looks up which labels those are.
	FindServices Action = "FindServices"
	// ReturnSource undoes SwapOwners and LeaveServices for the old pod.
	ReturnSource Action = "ReturnSource"
	// DeleteSource deletes the old pod.
	DeleteSource Action = "DeleteSource"
	// StartReplacement ends the hold on a replacement that waited for the old pod to stop.
	StartReplacement Action = "StartReplacement"
	// TidyReplacement removes the annotations that only the move needed.
	TidyReplacement Action = "TidyReplacement"
	// RecordTemplate stores the spec of a sequential move's replacement.
	RecordTemplate Action = "RecordTemplate"
	// Vacate takes the old pod from its owners, and deletes it and the previous one.
	Vacate Action = "Vacate"
	// ForceVacate is Vacate without the wait for their nodes.
	ForceVacate Action = "ForceVacate"
	// Lodge gives an interim pod what the old pod owns, and takes that from its owners.
	Lodge Action = "Lodge"
	// CreateRename creates the migration that Rename returns.
	CreateRename Action = "CreateRename"
	// DeleteRename deletes one that has failed.
	DeleteRename Action = "DeleteRename"
	// OpenSnapshot creates the PodSnapshot with its template, and lets the source write it.
	OpenSnapshot Action = "OpenSnapshot"
	// VerifySnapshot finds it in the store.
	VerifySnapshot Action = "VerifySnapshot"
	// KeepSnapshot marks it ready.
	KeepSnapshot Action = "KeepSnapshot"
	// GrantSnapshot lets the replacement's node read it.
	GrantSnapshot Action = "GrantSnapshot"
	// Lend gives a replacement that has no node to the old pod's owners.
	Lend Action = "Lend"
	// Reclaim takes it back.
	Reclaim Action = "Reclaim"
	// CatchUp gives a standby's pod the old pod's present labels and annotations.
	CatchUp Action = "CatchUp"
	// Enlist leaves it without only those labels that any replacement lacks.
	Enlist Action = "Enlist"
	// Shelter gives the migration what a pod on a silent node owns, and takes the pod from its Job.
	Shelter Action = "Shelter"
	// Unshelter undoes that.
	Unshelter Action = "Unshelter"
	// Ungate lets the scheduler place a suspended pod.
	Ungate Action = "Ungate"
)

// Decide returns the next move. A migration that is not a dry run must have its finalizer.
func Decide(world World) Decision {
	w := newWorkflows(world)
	w.deadline.noteProgress()
	w.heldCopy.noteDeletion()
	if w.status.Delegates() {
		w.caller.follow()
		return w.decision()
	} else if w.standby.keepUp() {
		return w.decision()
	}
	switch w.status.Phase {
	case "":
		w.attempts.start()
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
		if w.stores() {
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
		if w.ledger.Order == v1alpha1.OrderSuccessor {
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

// Stalled returns the next move when a request to the API server failed, so
// that the status says what is awaited, and the deadline still holds.
func Stalled(migration *v1alpha1.PodMigration, now time.Time, err error) Decision {
	w := newWorkflows(World{Now: now, Migration: migration})
	cause := v1alpha1.Problemf("", "%v", err).Message
	if w.status.Phase.Final() {
		return w.decision()
	}
	if w.status.Phase != v1alpha1.PhasePending || !w.attempts.cancelledOrLate("a request that keeps failing: "+cause) {
		w.sayf("Retrying a request that failed: %s", cause)
	}
	return w.decision()
}

// Admitted returns the next move once the API server has answered Propose or
// CreateReplacement with a pod. The world holds the status of that decision.
func Admitted(world World, sent, admitted *corev1.Pod) Decision {
	w := newWorkflows(world)
	alteration := replacement.Alteration(sent, admitted)
	switch {
	case w.status.Phase == v1alpha1.PhaseReplacing:
		// The placeholder was admitted unchanged, and now a restore is the only way on.
		w.status.TargetPodUID = admitted.UID
	case w.live() && alteration != nil:
		w.attempts.giveUp(alteration)
	case w.status.Phase != v1alpha1.PhasePending:
		w.status.TargetPodUID = admitted.UID
	default:
		w.opening.beginAttempt()
	}
	return w.decision()
}

// Rejected is like Admitted, for a refusal.
func Rejected(world World, problem *v1alpha1.Problem) Decision {
	w := newWorkflows(world)
	switch {
	case w.status.Phase == v1alpha1.PhaseReplacing:
		w.sequential.replacementRejected(problem)
	case problem.Reason == v1alpha1.ReasonQuotaExceeded && w.stores() && w.status.Phase == v1alpha1.PhasePending:
		w.opening.beginAttempt() // There is no second pod beside this one.
	case problem.Reason == v1alpha1.ReasonQuotaExceeded && w.status.Attempt > 1 && !w.Migration.Spec.DryRun && !w.waited(quotaLag):
		w.attempts.await("the quota to let go of the last replacement")
	default:
		w.attempts.giveUp(problem)
	}
	return w.decision()
}

// Recorded returns the next move once RecordTemplate has stored the template in the object with that UID.
func Recorded(world World, template types.UID) Decision {
	w := newWorkflows(world)
	w.ledger.Sequence.Template = template
	return w.decision()
}

// Withheld returns the next move once WithholdLabels is done.
func Withheld(world World) Decision {
	w := newWorkflows(world)
	w.parking.begin()
	return w.decision()
}

// Granted returns the next move once OpenSnapshot or GrantSnapshot is done.
func Granted(world World, access *v1alpha1.StoreAccess) Decision {
	w := newWorkflows(world)
	if w.status.StoreAccess = access; w.stores() {
		w.enter(v1alpha1.PhaseCopying)
		w.sayf("Waiting for the agent on %s to store the pod.", w.status.SourceNode)
	} else {
		w.status.TargetNode, w.status.Reason = w.Replacement.Spec.NodeName, ""
		w.step("")
	}
	return w.decision()
}

// Verified returns the next move once VerifySnapshot has found it.
func Verified(world World) Decision {
	w := newWorkflows(world)
	w.ledger.Storing.Verified = true
	return w.decision()
}

// Hindered returns the next move once an action on a snapshot has failed for a cause that would be the same next time.
func Hindered(world World, problem *v1alpha1.Problem) Decision {
	w := newWorkflows(world)
	w.attempts.giveUp(problem)
	return w.decision()
}

// Lodged returns the next move once Lodge is done.
func Lodged(world World) Decision {
	w := newWorkflows(world)
	w.step(v1alpha1.StepRetiring)
	return w.decision()
}

// CaughtUp returns the next move once CatchUp is done.
func CaughtUp(world World) Decision {
	w := newWorkflows(world)
	w.ledger.Standby.Copied, w.ledger.Sequence.Template = replacement.Sum(w.Source), ""
	return w.decision()
}

// Enlisted returns the next move once Enlist is done.
func Enlisted(world World) Decision {
	w := newWorkflows(world)
	w.step(v1alpha1.StepEnlisted)
	return w.decision()
}

// Sheltered returns the next move once Shelter is done.
func Sheltered(world World) Decision {
	w := newWorkflows(world)
	w.ledger.Standby.Sheltered = true
	return w.decision()
}

// Unsheltered returns the next move once Unshelter is done.
func Unsheltered(world World) Decision {
	w := newWorkflows(world)
	w.ledger.Standby.InDoubtSince, w.ledger.Standby.Sheltered = nil, false
	return w.decision()
}

// Leave returns the next move once FindServices has found the labels to take off the old pod.
func Leave(world World, labels map[string]string) Decision {
	w := newWorkflows(world)
	w.ledger.Labels = labels
	w.step(v1alpha1.StepLeaving)
	if len(labels) == 0 {
		w.step(v1alpha1.StepRetiring)
	}
	return w.decision()
}

// workflows are the parts of one decision.
type workflows struct {
	*move
	deadline   deadline
	outcome    outcome
	attempts   attempts
	checks     checks
	placer     placer
	turn       turn
	successor  successor
	opening    opening
	parking    parking
	arrival    arrival
	retirement retirement
	finishing  finishing
	heldCopy   heldCopy
	sequential sequential
	copying    copying
	storing    storing
	resuming   resuming
	handoff    handoff
	undoing    undoing
	standby    standby
	caller     caller
}

func newWorkflows(world World) (w workflows) {
	// The replacement's name derives from the status, so the copy holds the new one.
	world.Migration = world.Migration.DeepCopy()
	w.move = &move{facts: facts{world, &world.Migration.Status, &world.Migration.Status.Ledger}}
	w.deadline = deadline{w.move}
	w.outcome = outcome{w.move}
	w.attempts = attempts{w.move, w.deadline, w.outcome}
	w.checks = checks{w.move, w.attempts, w.outcome}
	w.placer = placer{w.move, w.attempts, w.checks}
	w.turn = turn{w.move, w.attempts, w.deadline}
	w.successor = successor{w.move, w.outcome}
	w.caller = caller{w.move, w.attempts, w.turn}
	w.opening = opening{w.move, w.attempts, w.outcome, w.successor, w.checks, w.placer, w.turn, w.deadline, w.caller}
	w.parking = parking{w.move, w.attempts, w.placer, w.turn}
	w.arrival = arrival{w.move}
	w.retirement = retirement{w.move, w.arrival, w.outcome}
	w.finishing = finishing{w.move, w.attempts, w.arrival, w.outcome, w.retirement, interim{w.move, w.arrival}}
	w.heldCopy = heldCopy{w.move}
	w.resuming = resuming{w.move, w.attempts, w.outcome}
	w.sequential = sequential{w.move, w.attempts, w.placer, w.outcome, w.finishing, w.resuming}
	w.storing = storing{w.move, w.attempts, w.sequential, w.outcome}
	w.standby = standby{w.move, w.attempts, w.placer, w.parking, w.sequential, w.deadline}
	w.copying = copying{w.move, w.finishing, w.heldCopy, w.sequential, w.attempts, w.placer, w.standby}
	w.handoff = handoff{w.move, w.finishing, w.attempts, w.placer, w.sequential}
	w.undoing = undoing{w.move, w.finishing, w.sequential, w.attempts, w.heldCopy}
	return w
}

func (w workflows) decision() Decision {
	w.deadline.followProgress()
	return Decision{Status: *w.status, Action: w.action, Pod: w.pod}
}
