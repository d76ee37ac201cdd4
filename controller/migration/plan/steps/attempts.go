package steps

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Attempts begins attempts, gives them up, and chooses what follows.
type Attempts struct {
	*Move
	Deadline Deadline
	Outcome  Outcome
}

// Start is a migration's first decision.
func (a Attempts) Start() {
	a.Status.StartTime = new(metav1.NewTime(a.Now))
	a.Status.Strategy, a.Status.Policy, a.Status.Workload = v1alpha1.StrategyLive, a.Policy, a.Survey.Workload
	if a.Migration.Terms().Strategy == v1alpha1.StrategyHandoff {
		a.Status.Strategy = v1alpha1.StrategyHandoff
	}
	if mode := a.Migration.Spec.Store; mode != v1alpha1.StoreSuspendIfNoRoom {
		a.Ledger.Storing.Mode = mode
	}
	a.Deadline.Restart()
	a.Next()
}

// Next begins an attempt, with only what the earlier ones have learnt.
func (a Attempts) Next() {
	status := a.Status
	// No agent has heard of an attempt that is still Pending, so its number is free.
	if status.Phase != v1alpha1.PhasePending {
		status.Attempt++
	}
	status.Engine, status.HandoffPeerIP, status.TargetOutOfService = "", "", false
	status.TargetNode, status.TargetPod, status.TargetPodUID = "", "", ""
	status.SourceIPs, status.TargetIPs = nil, nil
	status.Sequential, status.Reservation, status.HeldCopy = false, nil, ""
	status.Snapshot, status.StoreAccess, status.Standby = "", nil, ""
	*a.Ledger = v1alpha1.Ledger{Faults: a.Ledger.Faults, Restarts: a.Ledger.Restarts, ByDigest: a.Ledger.ByDigest, Cramped: a.Ledger.Cramped,
		APIClient: a.Ledger.APIClient, LacksOnlyNode: a.Ledger.LacksOnlyNode,
		Storing: v1alpha1.Storing{Mode: a.Ledger.Storing.Mode, InsteadOfHandoff: a.Ledger.Storing.InsteadOfHandoff}}
	a.Enter(v1alpha1.PhasePending)
	a.Sayf("Checking the pod and the nodes.")
}

// GiveUp ends the attempt. From Scheduling on it has to be undone first.
func (a Attempts) GiveUp(cause *v1alpha1.Problem) {
	a.Deadline.LeaveQueue()
	if a.Status.Phase == v1alpha1.PhasePending || a.Status.Phase == v1alpha1.PhasePreflight || a.Status.Phase == v1alpha1.PhaseQueued {
		a.Conclude(*cause)
		return
	}
	if a.Ledger.UndoneFrom, a.Ledger.Cause = a.Status.Phase, cause; a.Status.Phase == v1alpha1.PhaseStandby {
		a.Ledger.UndoneFrom, a.Status.Deadline = v1alpha1.PhaseCopying, wholeSeconds(a.Now.Add(a.Timeout()))
	}
	a.Enter(v1alpha1.PhaseUndoing)
	a.SayUndoing("")
}

// StoppedBy gives up, and returns true, if there is a problem.
func (a Attempts) StoppedBy(problem *v1alpha1.Problem) bool {
	if problem != nil {
		a.GiveUp(problem)
	}
	return problem != nil
}

// CancelledOrLate gives up, and returns true, if the PodMigration was cancelled or
// its deadline passed while it waited for something.
func (a Attempts) CancelledOrLate(awaited string) bool {
	switch {
	case a.Cancelled():
		a.GiveUp(Cancellation())
	case a.Late():
		a.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The migration was still waiting for %s after %s", awaited, a.Allowance()))
	default:
		return false
	}
	return true
}

// Await says what the attempt waits for, unless it is time to give up.
func (a Attempts) Await(awaited string) {
	if !a.CancelledOrLate(awaited) {
		a.Sayf("Waiting for %s.", awaited)
	}
}

// PlaceReserved reports whether no other pod can take this one's place. Otherwise it sees to that, or gives up.
func (a Attempts) PlaceReserved() bool {
	switch {
	case a.Ledger.Step != v1alpha1.StepReserving:
		a.Step(v1alpha1.StepReserving)
		a.ReservePlace()
	case !a.Unreserved:
		return true
	case a.Waited(ReservationPatience):
		a.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonNotReserved, "The API server went on admitting other pods in the place of %s", a.Migration.Spec.PodName))
	}
	return false
}

// Conclude follows an attempt that left nothing behind with another, or fails.
func (a Attempts) Conclude(problems ...v1alpha1.Problem) {
	severity := []v1alpha1.Recourse{v1alpha1.RecourseNone, v1alpha1.RecourseHandoff, v1alpha1.RecourseRetry}
	problems = slices.SortedStableFunc(slices.Values(problems), func(a, b v1alpha1.Problem) int {
		return slices.Index(severity, a.Reason.Info().Recourse) - slices.Index(severity, b.Reason.Info().Recourse)
	})
	recourse := problems[0].Reason.Info().Recourse
	// The scheduler chose a node that joined meanwhile and proved unfit. The next attempt avoids it.
	if recourse == v1alpha1.RecourseHandoff && a.Ledger.UndoneFrom == v1alpha1.PhaseScheduling &&
		a.Migration.Spec.TargetNode == "" && problems[0].Reason != v1alpha1.ReasonAdmissionChangedPod {
		recourse = v1alpha1.RecourseRetry
	}
	// Without the store such a pod is evicted, so that is given more than one chance.
	if problems[0].Reason == v1alpha1.ReasonStoreFailed && a.Stores() && a.Migration.Spec.Store == v1alpha1.StoreSuspendIfNoRoom {
		recourse = v1alpha1.RecourseRetry
	}
	switch {
	// Its node asks for another standby, and a move that it was to carry out goes on by itself.
	case a.Migration.Spec.Standby != "" && (problems[0].Reason != v1alpha1.ReasonImageMismatch || !a.Migration.StandsBy()):
		a.Outcome.Fail(problems...)
	case problems[0].Reason == v1alpha1.ReasonDisruptionBudget && a.Ledger.UndoneFrom != "" && !a.Late():
		// Another pod took the budget's last disruption while this one was copied. The next attempt waits for one.
		a.Next()
	case problems[0].Reason == v1alpha1.ReasonImageMismatch && !a.Ledger.ByDigest && !a.Cancelled() &&
		a.Source != nil && replacement.PinImages(a.Source.Spec.DeepCopy(), a.Source):
		a.Ledger.ByDigest = true
		a.Next()
	case lacksRoom(problems[0].Reason) && a.MaySuspend():
		a.suspend(v1alpha1.Storing{InsteadOfHandoff: a.Unfitness() != nil})
	case recourse == v1alpha1.RecourseNone:
		a.Outcome.Fail(problems...)
	case a.Cancelled():
		a.Outcome.Fail(*Cancellation())
	case recourse == v1alpha1.RecourseRetry && a.Ledger.Faults+1 < MaxAttempts && !a.Late():
		a.Ledger.Faults++
		a.Next()
	case a.PrefersStore() && a.targetWasUnfit(problems[0].Reason):
		a.suspend(v1alpha1.Storing{InsteadOfHandoff: true})
	case a.Stores() && !a.Ledger.Storing.InsteadOfHandoff || a.Migration.Spec.FromSnapshot != "":
		a.Outcome.Fail(problems...)
	case a.Live() && a.Migration.Terms().Strategy == v1alpha1.StrategyLive:
		a.Ledger.RestartWithheld = true
		a.Outcome.Fail(problems...)
	case a.Live() && !a.Migration.Spec.AllowRestart && a.Source != nil && preflight.Irreplaceable(a.Source) != "":
		a.Ledger.RestartWithheld = true
		a.Outcome.Fail(problems...)
		a.Status.Message += " The pod " + preflight.Irreplaceable(a.Source) + ", so it is left running. To restart it on another node " +
			"without its memory and files, ask for strategy: Handoff (--strategy Handoff)."
	case a.Live():
		a.Status.Strategy, a.Ledger.Faults, a.Ledger.Storing = v1alpha1.StrategyHandoff, 0, v1alpha1.Storing{}
		a.Outcome.setProblems(problems)
		a.Deadline.Restart()
		a.Next()
	default:
		a.Outcome.Fail(problems...)
	}
}

func (a Attempts) suspend(storing v1alpha1.Storing) {
	storing.Mode = v1alpha1.StoreSuspend
	a.Ledger.Storing, a.Ledger.Faults = storing, 0
	a.Deadline.Restart()
	a.Next()
}

// targetWasUnfit reports whether the attempt has failed for its choice of node, and another node might do.
func (a Attempts) targetWasUnfit(reason v1alpha1.Reason) bool {
	refusal := a.Status.CurrentTarget().Problem
	return slices.Contains([]v1alpha1.Reason{v1alpha1.ReasonIncompatibleNode, v1alpha1.ReasonInsufficientSpace, v1alpha1.ReasonNodeNotCapable}, reason) &&
		(a.Ledger.UndoneFrom == v1alpha1.PhaseScheduling || refusal != nil && refusal.Reason == reason)
}

// lacksRoom reports whether a pod cannot move only because there is no room for a second.
func lacksRoom(reason v1alpha1.Reason) bool {
	return reason == v1alpha1.ReasonTargetFull || reason == v1alpha1.ReasonQuotaExceeded
}

// SayUndoing gives the cause, and what is awaited if anything is.
func (a Attempts) SayUndoing(awaited string) {
	why := "Another node has become fit to take the pod"
	if cause := a.Ledger.Cause; cause != nil {
		why = strings.TrimRight(cause.Error(), ". \n")
	} else if a.Ledger.Cramped && a.Status.ViaInterim() {
		why = "The node has no room for two such pods, so the next attempt is sequential"
	}
	if awaited != "" {
		why += ". Waiting for " + awaited
	}
	a.Sayf("Undoing attempt %d. %s.", a.Status.Attempt, why)
}

// SourceStopped gives up, and returns true, if the old pod is going or gone.
func (a Attempts) SourceStopped() bool {
	fate := observed.Fate(a.Source)
	return fate != "" && a.StoppedBy(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s", a.Migration.Spec.PodName, fate))
}

// SourceRestarted gives up, and returns true, if the processes that were judged are no longer those that run.
func (a Attempts) SourceRestarted() bool {
	restarted := replacement.Restarts(a.Source) != a.Ledger.Restarts
	return restarted && a.StoppedBy(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "A container of pod %s restarted", a.Source.Name))
}

// ContainerFinished gives up, and returns true, if a container has finished since the source's agent saw it run.
func (a Attempts) ContainerFinished() bool {
	for name := range replacement.Finished(a.Source) {
		if _, ran := a.Status.CurrentSource().Images[name]; ran {
			return a.StoppedBy(v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "Container %s has finished", name))
		}
	}
	return false
}

// AgentGaveUp gives up, and returns true, if either agent has.
func (a Attempts) AgentGaveUp() bool {
	problems := a.AgentProblems()
	return len(problems) > 0 && a.StoppedBy(observed.MostTelling(problems))
}

// TargetLeaves gives up, and returns true, if a drain of the target has begun.
func (a Attempts) TargetLeaves() bool {
	why := a.Cluster.Leaving(a.Status.TargetNode)
	return why != "" && !a.Migration.Renames() && a.StoppedBy(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Node %s %s", a.Status.TargetNode, why))
}

// Cancellation is the cause of a move that was asked to stop in time.
func Cancellation() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "The move was cancelled, and the pod was left where it was")
}
