package plan

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// attempts begins attempts, gives them up, and chooses what follows.
type attempts struct {
	*move
	deadline deadline
	outcome  outcome
}

func (a attempts) start() {
	a.status.StartTime = new(metav1.NewTime(a.Now))
	a.status.Strategy, a.status.Policy, a.status.Workload = v1alpha1.StrategyLive, a.Policy, a.Survey.Workload
	if a.Migration.Terms().Strategy == v1alpha1.StrategyHandoff {
		a.status.Strategy = v1alpha1.StrategyHandoff
	}
	if mode := a.Migration.Spec.Store; mode != v1alpha1.StoreSuspendIfNoRoom {
		a.ledger.Storing.Mode = mode
	}
	a.deadline.restart()
	a.next()
}

func (a attempts) next() {
	status := a.status
	// No agent has heard of an attempt that is still Pending, so its number is free.
	if status.Phase != v1alpha1.PhasePending {
		status.Attempt++
	}
	status.Engine, status.HandoffPeerIP, status.TargetOutOfService = "", "", false
	status.TargetNode, status.TargetPod, status.TargetPodUID = "", "", ""
	status.SourceIPs, status.TargetIPs = nil, nil
	status.Sequential, status.Reservation, status.HeldCopy = false, nil, ""
	status.Snapshot, status.StoreAccess, status.Standby = "", nil, ""
	*a.ledger = v1alpha1.Ledger{Faults: a.ledger.Faults, Restarts: a.ledger.Restarts, ByDigest: a.ledger.ByDigest, Cramped: a.ledger.Cramped,
		Storing: v1alpha1.Storing{Mode: a.ledger.Storing.Mode}}
	a.enter(v1alpha1.PhasePending)
	a.sayf("Checking the pod and the nodes.")
}

// giveUp ends the attempt. From Scheduling on it has to be undone first.
func (a attempts) giveUp(cause *v1alpha1.Problem) {
	a.deadline.leaveQueue()
	if a.status.Phase == v1alpha1.PhasePending || a.status.Phase == v1alpha1.PhasePreflight || a.status.Phase == v1alpha1.PhaseQueued {
		a.conclude(*cause)
		return
	}
	if a.ledger.UndoneFrom, a.ledger.Cause = a.status.Phase, cause; a.status.Phase == v1alpha1.PhaseStandby {
		a.ledger.UndoneFrom, a.status.Deadline = v1alpha1.PhaseCopying, wholeSeconds(a.Now.Add(a.timeout()))
	}
	a.enter(v1alpha1.PhaseUndoing)
	a.sayUndoing("")
}

// stoppedBy gives up, and returns true, if there is a problem.
func (a attempts) stoppedBy(problem *v1alpha1.Problem) bool {
	if problem != nil {
		a.giveUp(problem)
	}
	return problem != nil
}

// cancelledOrLate gives up, and returns true, if the PodMigration was cancelled or
// its deadline passed while it waited for something.
func (a attempts) cancelledOrLate(awaited string) bool {
	switch {
	case a.cancelled():
		a.giveUp(cancellation())
	case a.late():
		a.giveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The migration was still waiting for %s after %s", awaited, a.allowance()))
	default:
		return false
	}
	return true
}

// await says what the attempt waits for, unless it is time to give up.
func (a attempts) await(awaited string) {
	if !a.cancelledOrLate(awaited) {
		a.sayf("Waiting for %s.", awaited)
	}
}

// placeReserved reports whether no other pod can take this one's place. Otherwise it sees to that, or gives up.
func (a attempts) placeReserved() bool {
	switch {
	case a.ledger.Step != v1alpha1.StepReserving:
		a.step(v1alpha1.StepReserving)
		a.reservePlace()
	case !a.Unreserved:
		return true
	case a.waited(reservationPatience):
		a.giveUp(v1alpha1.Problemf(v1alpha1.ReasonNotReserved, "The API server went on admitting other pods in the place of %s", a.Migration.Spec.PodName))
	}
	return false
}

// conclude follows an attempt that left nothing behind with another, or fails.
func (a attempts) conclude(problems ...v1alpha1.Problem) {
	severity := []v1alpha1.Recourse{v1alpha1.RecourseNone, v1alpha1.RecourseHandoff, v1alpha1.RecourseRetry}
	problems = slices.SortedStableFunc(slices.Values(problems), func(a, b v1alpha1.Problem) int {
		return slices.Index(severity, a.Reason.Info().Recourse) - slices.Index(severity, b.Reason.Info().Recourse)
	})
	recourse := problems[0].Reason.Info().Recourse
	// The scheduler chose a node that joined meanwhile and proved unfit. The next attempt avoids it.
	if recourse == v1alpha1.RecourseHandoff && a.ledger.UndoneFrom == v1alpha1.PhaseScheduling &&
		a.Migration.Spec.TargetNode == "" && problems[0].Reason != v1alpha1.ReasonAdmissionChangedPod {
		recourse = v1alpha1.RecourseRetry
	}
	switch {
	// Its node asks for another standby, and a move that it was to carry out goes on by itself.
	case a.Migration.Spec.Standby != "" && (problems[0].Reason != v1alpha1.ReasonImageMismatch || !a.Migration.StandsBy()):
		a.outcome.fail(problems...)
	case problems[0].Reason == v1alpha1.ReasonDisruptionBudget && a.ledger.UndoneFrom != "" && !a.late():
		// Another pod took the budget's last disruption while this one was copied. The next attempt waits for one.
		a.next()
	case problems[0].Reason == v1alpha1.ReasonImageMismatch && !a.ledger.ByDigest && !a.cancelled() &&
		a.Source != nil && replacement.PinImages(a.Source.Spec.DeepCopy(), a.Source):
		a.ledger.ByDigest = true
		a.next()
	case problems[0].Reason == v1alpha1.ReasonTargetFull && a.maySuspend():
		a.ledger.Storing.Mode, a.ledger.Faults = v1alpha1.StoreSuspend, 0
		a.deadline.restart()
		a.next()
	case recourse == v1alpha1.RecourseNone:
		a.outcome.fail(problems...)
	case a.cancelled():
		a.outcome.fail(*cancellation())
	case recourse == v1alpha1.RecourseRetry && a.ledger.Faults+1 < maxAttempts && !a.late():
		a.ledger.Faults++
		a.next()
	case a.stores() || a.Migration.Spec.FromSnapshot != "":
		a.outcome.fail(problems...)
	case a.live() && a.Migration.Terms().Strategy == v1alpha1.StrategyLive:
		a.ledger.RestartWithheld = true
		a.outcome.fail(problems...)
	case a.live() && !a.Migration.Spec.AllowRestart && a.Source != nil && preflight.Irreplaceable(a.Source) != "":
		a.ledger.RestartWithheld = true
		a.outcome.fail(problems...)
		a.status.Message += " The pod " + preflight.Irreplaceable(a.Source) + ", so it is left running. To restart it on another node " +
			"without its memory and files, ask for strategy: Handoff (--strategy Handoff)."
	case a.live():
		a.status.Strategy, a.ledger.Faults = v1alpha1.StrategyHandoff, 0
		a.outcome.setProblems(problems)
		a.deadline.restart()
		a.next()
	default:
		a.outcome.fail(problems...)
	}
}

func (a attempts) sayUndoing(awaited string) {
	why := "Another node has become fit to take the pod"
	if cause := a.ledger.Cause; cause != nil {
		why = strings.TrimRight(cause.Error(), ". \n")
	} else if a.ledger.Cramped && a.status.ViaInterim() {
		why = "The node has no room for two such pods, so the next attempt is sequential"
	}
	if awaited != "" {
		why += ". Waiting for " + awaited
	}
	a.sayf("Undoing attempt %d. %s.", a.status.Attempt, why)
}

// sourceStopped gives up, and returns true, if the old pod is going or gone.
func (a attempts) sourceStopped() bool {
	fate := fate(a.Source)
	return fate != "" && a.stoppedBy(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s %s", a.Migration.Spec.PodName, fate))
}

// sourceRestarted gives up, and returns true, if the processes that were judged are no longer those that run.
func (a attempts) sourceRestarted() bool {
	restarted := replacement.Restarts(a.Source) != a.ledger.Restarts
	return restarted && a.stoppedBy(v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "A container of pod %s restarted", a.Source.Name))
}

// containerFinished gives up, and returns true, if a container has finished since the source's agent saw it run.
func (a attempts) containerFinished() bool {
	for name := range replacement.Finished(a.Source) {
		if _, ran := a.status.CurrentSource().Images[name]; ran {
			return a.stoppedBy(v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "Container %s has finished", name))
		}
	}
	return false
}

// agentGaveUp gives up, and returns true, if either agent has.
func (a attempts) agentGaveUp() bool {
	problems := a.agentProblems()
	return len(problems) > 0 && a.stoppedBy(mostTelling(problems))
}

// targetLeaves gives up, and returns true, if a drain of the target has begun.
func (a attempts) targetLeaves() bool {
	why := a.Cluster.Leaving(a.status.TargetNode)
	return why != "" && !a.Migration.Renames() && a.stoppedBy(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "Node %s %s", a.status.TargetNode, why))
}

func cancellation() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "The move was cancelled, and the pod was left where it was")
}

func sourceProblems(report v1alpha1.SourceReport) []v1alpha1.Problem {
	if len(report.Problems) == 0 {
		return []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonNodeError, "The source agent reported %s and gave no cause", report.State)}
	}
	return report.Problems
}

// mostTelling returns the first problem that is not the mere echo of another.
func mostTelling(problems []v1alpha1.Problem) *v1alpha1.Problem {
	echoes := []v1alpha1.Reason{v1alpha1.ReasonTransferFailed, v1alpha1.ReasonCancelled}
	return new(slices.MinFunc(problems, func(a, b v1alpha1.Problem) int {
		return slices.Index(echoes, a.Reason) - slices.Index(echoes, b.Reason)
	}))
}
