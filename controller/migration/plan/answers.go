package plan

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/replacement"
)

// Stalled returns the next move when a request to the API server failed, so
// that the status says what is awaited, and the deadline still holds.
func Stalled(migration *v1alpha1.PodMigration, now time.Time, err error) Decision {
	w := newWorkflows(observed.World{Now: now, Migration: migration})
	cause := v1alpha1.Problemf("", "%v", err).Message
	if w.Status.Phase.Final() {
		return w.decision()
	}
	// Later, the agents may be at work, and only all that is observed tells whether the attempt can be given up.
	early := slices.Contains([]v1alpha1.Phase{v1alpha1.PhasePending, v1alpha1.PhaseScheduling, v1alpha1.PhaseParking, v1alpha1.PhasePreparing}, w.Status.Phase)
	if !early || !w.Attempts.CancelledOrLate("a request that keeps failing: "+cause) {
		w.Sayf("Retrying a request that failed: %s", cause)
	}
	return w.decision()
}

// Admitted returns the next move once the API server has answered Propose or
// CreateReplacement with a pod. The world holds the status of that decision.
func Admitted(world observed.World, sent, admitted *corev1.Pod) Decision {
	w := newWorkflows(world)
	alteration := replacement.Alteration(sent, admitted)
	switch {
	case w.Status.Phase == v1alpha1.PhaseReplacing:
		// The placeholder was admitted unchanged, and now a restore is the only way on.
		w.Status.TargetPodUID = admitted.UID
	case w.Live() && alteration != nil:
		w.Attempts.GiveUp(alteration)
	case w.Status.Phase != v1alpha1.PhasePending:
		w.Status.TargetPodUID = admitted.UID
	default:
		w.opening.beginAttempt()
	}
	return w.decision()
}

// Rejected is like Admitted, for a refusal.
func Rejected(world observed.World, problem *v1alpha1.Problem) Decision {
	w := newWorkflows(world)
	switch {
	case w.Status.Phase == v1alpha1.PhaseReplacing:
		w.sequential.replacementRejected(problem)
	case problem.Reason == v1alpha1.ReasonQuotaExceeded && w.Quota.RefusalMayPass():
		w.opening.beginAttempt()
	case problem.Reason == v1alpha1.ReasonQuotaExceeded && w.Quota.Awaited():
	default:
		w.Attempts.GiveUp(problem)
	}
	return w.decision()
}

// Recorded returns the next move once RecordTemplate has stored the template in the object with that UID.
func Recorded(world observed.World, template types.UID) Decision {
	w := newWorkflows(world)
	w.Ledger.Sequence.Template = template
	return w.decision()
}

// Heralded returns the next move once the API server has answered SendHerald.
func Heralded(world observed.World, admitted bool) Decision {
	w := newWorkflows(world)
	w.herald.sent(admitted)
	return w.decision()
}

// Dismissed returns the next move once DismissHerald is done.
func Dismissed(world observed.World) Decision {
	w := newWorkflows(world)
	w.herald.dismissed()
	return w.decision()
}

// Withheld returns the next move once WithholdLabels is done.
func Withheld(world observed.World) Decision {
	w := newWorkflows(world)
	w.parking.begin()
	return w.decision()
}

// Granted returns the next move once OpenSnapshot or GrantSnapshot is done.
func Granted(world observed.World, access *v1alpha1.StoreAccess) Decision {
	w := newWorkflows(world)
	if w.Status.StoreAccess = access; w.Stores() {
		w.Enter(v1alpha1.PhaseCopying)
		w.Sayf("Waiting for the agent on %s to store the pod.", w.Status.SourceNode)
	} else {
		w.Status.TargetNode, w.Status.Reason = w.Replacement.Spec.NodeName, ""
		w.Step("")
	}
	return w.decision()
}

// Verified returns the next move once VerifySnapshot has found it.
func Verified(world observed.World) Decision {
	w := newWorkflows(world)
	w.Ledger.Storing.Verified = true
	return w.decision()
}

// Authenticated is Verified for a snapshot that is read whole. next is where that is to go on, or 0 at its end.
func Authenticated(world observed.World, next int32) Decision {
	w := newWorkflows(world)
	w.Ledger.Storing.ReadPacks, w.Ledger.Storing.Verified = next, next == 0
	w.Deadline.Restart()
	w.Sayf("Reading PodSnapshot %s before the pod is given up for it.", w.Status.Snapshot)
	return w.decision()
}

// Hindered returns the next move once an action has failed for a cause that would be the same next time.
func Hindered(world observed.World, problem *v1alpha1.Problem) Decision {
	w := newWorkflows(world)
	w.Attempts.GiveUp(problem)
	return w.decision()
}

// Lodged returns the next move once Lodge is done.
func Lodged(world observed.World) Decision {
	w := newWorkflows(world)
	w.Step(v1alpha1.StepRetiring)
	return w.decision()
}

// CaughtUp returns the next move once CatchUp is done.
func CaughtUp(world observed.World) Decision {
	w := newWorkflows(world)
	w.Ledger.Standby.Copied, w.Ledger.Sequence.Template = replacement.Sum(w.Source), ""
	return w.decision()
}

// Enlisted returns the next move once Enlist is done.
func Enlisted(world observed.World) Decision {
	w := newWorkflows(world)
	w.Step(v1alpha1.StepEnlisted)
	return w.decision()
}

// Sheltered returns the next move once Shelter is done.
func Sheltered(world observed.World) Decision {
	w := newWorkflows(world)
	w.Ledger.Shelter = v1alpha1.ShelterDone
	return w.decision()
}

// Loosened returns the next move once the API server has answered Loosen.
func Loosened(world observed.World, admitted bool) Decision {
	w := newWorkflows(world)
	if w.Ledger.Shelter = v1alpha1.ShelterTight; admitted {
		w.Ledger.Shelter = v1alpha1.ShelterLoose
		w.ReleaseReservation()
	}
	return w.decision()
}

// Relented returns the next move once Relent is done.
func Relented(world observed.World) Decision {
	w := newWorkflows(world)
	w.Ledger.Standby.Tolerated = nil
	return w.decision()
}

// Unsheltered returns the next move once Unshelter is done.
func Unsheltered(world observed.World) Decision {
	w := newWorkflows(world)
	w.Ledger.Standby.InDoubtSince, w.Ledger.Standby.Tolerated, w.Ledger.Shelter = nil, nil, ""
	return w.decision()
}

// Leave returns the next move once FindServices has found the labels to take off the old pod.
func Leave(world observed.World, labels map[string]string) Decision {
	w := newWorkflows(world)
	w.Ledger.Labels = labels
	w.Step(v1alpha1.StepLeaving)
	if len(labels) == 0 {
		w.Step(v1alpha1.StepRetiring)
	}
	return w.decision()
}

// Left returns the next move once LeaveServices is done. The proxies' time counts from then.
func Left(world observed.World) Decision {
	w := newWorkflows(world)
	w.Step(v1alpha1.StepLeaving)
	return w.decision()
}
