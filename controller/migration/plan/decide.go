package plan

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// Decide returns the next move. A migration that is not a dry run must have its finalizer.
func Decide(world World) Decision {
	w := newWorkflows(world)
	w.deadline.noteProgress()
	w.heldCopy.noteDeletion()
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
	w.opening = opening{w.move, w.attempts, w.outcome, w.successor, w.checks, w.placer, w.turn, w.deadline}
	w.parking = parking{w.move, w.attempts, w.placer, w.turn}
	w.arrival = arrival{w.move}
	w.retirement = retirement{w.move, w.arrival, w.outcome}
	w.finishing = finishing{w.move, w.attempts, w.arrival, w.outcome, w.retirement, interim{w.move, w.arrival}}
	w.heldCopy = heldCopy{w.move}
	w.resuming = resuming{w.move, w.attempts, w.outcome}
	w.sequential = sequential{w.move, w.attempts, w.placer, w.outcome, w.finishing, w.resuming}
	w.storing = storing{w.move, w.attempts, w.sequential, w.outcome}
	w.copying = copying{w.move, w.finishing, w.heldCopy, w.sequential, w.attempts, w.placer}
	w.handoff = handoff{w.move, w.finishing, w.attempts, w.placer, w.sequential}
	w.undoing = undoing{w.move, w.finishing, w.sequential, w.attempts, w.heldCopy}
	return w
}

func (w workflows) decision() Decision {
	w.deadline.followProgress()
	return Decision{Status: *w.status, Action: w.action, Pod: w.pod}
}
