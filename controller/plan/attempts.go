package plan

import (
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// maxProblems bounds status.problems.
const maxProblems = 32

func (d *decider) start() {
	d.status.StartTime = new(metav1.NewTime(d.Now))
	d.status.Strategy = v1alpha1.StrategyLive
	if d.Migration.Spec.Strategy == v1alpha1.StrategyHandoff {
		d.status.Strategy = v1alpha1.StrategyHandoff
	}
	d.setDeadline()
	d.nextAttempt()
}

func (d *decider) setDeadline() {
	d.allowUntil(d.Now.Add(d.timeout()))
}

func (d *decider) allowUntil(deadline time.Time) {
	d.status.Deadline = wholeSeconds(deadline)
	if latest := d.Migration.Spec.Deadline; latest != nil && latest.Before(d.status.Deadline) {
		d.status.Deadline = latest
	}
}

// wholeSeconds rounds up, since the API keeps no more.
func wholeSeconds(t time.Time) *metav1.Time {
	return new(metav1.NewTime(t.Add(time.Second - 1).Truncate(time.Second)))
}

func (d *decider) nextAttempt() {
	status := d.status
	// No agent has heard of an attempt that is still Pending, so its number is free.
	if status.Phase != v1alpha1.PhasePending {
		status.Attempt++
	}
	status.Engine, status.HandoffPeerIP, status.TargetOutOfService = "", "", false
	status.TargetNode, status.TargetPod, status.TargetPodUID = "", "", ""
	status.SourceIPs, status.TargetIPs = nil, nil
	status.Sequential, status.Reservation, status.HeldCopy = false, nil, ""
	*d.ledger = v1alpha1.Ledger{Faults: d.ledger.Faults, Restarts: d.ledger.Restarts}
	d.enter(v1alpha1.PhasePending)
	d.sayf("Checking the pod and the nodes.")
}

// giveUp ends the attempt. From Scheduling on it has to be undone first.
func (d *decider) giveUp(cause *v1alpha1.Problem) {
	d.leaveQueue()
	if d.status.Phase == v1alpha1.PhasePending || d.status.Phase == v1alpha1.PhasePreflight || d.status.Phase == v1alpha1.PhaseQueued {
		d.conclude(*cause)
		return
	}
	d.ledger.UndoneFrom, d.ledger.Cause = d.status.Phase, cause
	d.enter(v1alpha1.PhaseUndoing)
	d.sayUndoing("")
}

// cancelledOrLate gives up, and returns true, if the PodMigration was deleted or
// its deadline passed while it waited for something.
func (d *decider) cancelledOrLate(awaited string) bool {
	switch {
	case d.Migration.DeletionTimestamp != nil:
		d.giveUp(cancelled())
	case d.late():
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The migration was still waiting for %s after %s", awaited, d.allowance()))
	default:
		return false
	}
	return true
}

// await says what the attempt waits for, unless it is time to give up.
func (d *decider) await(awaited string) {
	if !d.cancelledOrLate(awaited) {
		d.sayf("Waiting for %s.", awaited)
	}
}

func cancelled() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "The PodMigration was deleted")
}

// conclude follows an attempt that left nothing behind with another, or fails.
func (d *decider) conclude(problems ...v1alpha1.Problem) {
	severity := []v1alpha1.Recourse{v1alpha1.RecourseNone, v1alpha1.RecourseHandoff, v1alpha1.RecourseRetry}
	problems = slices.SortedStableFunc(slices.Values(problems), func(a, b v1alpha1.Problem) int {
		return slices.Index(severity, a.Reason.Info().Recourse) - slices.Index(severity, b.Reason.Info().Recourse)
	})
	recourse := problems[0].Reason.Info().Recourse
	// The scheduler chose a node that joined meanwhile and proved unfit. The next attempt avoids it.
	if recourse == v1alpha1.RecourseHandoff && d.ledger.UndoneFrom == v1alpha1.PhaseScheduling &&
		d.Migration.Spec.TargetNode == "" && problems[0].Reason != v1alpha1.ReasonAdmissionChangedPod {
		recourse = v1alpha1.RecourseRetry
	}
	// Another pod took the budget's last disruption while this one was copied. The next attempt waits for one.
	if problems[0].Reason == v1alpha1.ReasonDisruptionBudget && d.ledger.UndoneFrom != "" && !d.late() {
		d.nextAttempt()
		return
	}

	switch {
	case recourse == v1alpha1.RecourseNone:
		d.fail(problems...)
	case d.Migration.DeletionTimestamp != nil:
		d.fail(*cancelled())
	case recourse == v1alpha1.RecourseRetry && d.ledger.Faults+1 < maxAttempts && !d.late():
		d.ledger.Faults++
		d.nextAttempt()
	case d.live() && d.Migration.Spec.Strategy == v1alpha1.StrategyLive:
		d.ledger.RestartWithheld = true
		d.fail(problems...)
	case d.live() && !d.Migration.Spec.AllowRestart && d.Source != nil && preflight.Irreplaceable(d.Source) != "":
		d.ledger.RestartWithheld = true
		d.fail(problems...)
		d.status.Message += " The pod " + preflight.Irreplaceable(d.Source) + ", so it is left running. To restart it on another node " +
			"without its memory and files, ask for strategy: Handoff (--strategy Handoff)."
	case d.live():
		d.status.Strategy, d.ledger.Faults = v1alpha1.StrategyHandoff, 0
		d.setProblems(problems)
		d.setDeadline()
		d.nextAttempt()
	default:
		d.fail(problems...)
	}
}

func (d *decider) setProblems(problems []v1alpha1.Problem) {
	d.status.Problems = problems[:min(len(problems), maxProblems)]
	d.status.Reason = problems[0].Reason
}

// fail keeps why the move was not live after why it failed.
func (d *decider) fail(problems ...v1alpha1.Problem) {
	notLive := d.status.Problems
	d.setProblems(slices.Concat(problems, notLive))
	d.status.Message = problems[0].Explain()
	if len(notLive) > 0 {
		d.status.Message += " A live move was ruled out by " + notLive[0].Error()
	}
	d.end(v1alpha1.PhaseFailed)
}

// succeed words the outcome so that it is as true of a dry run as of a real one.
func (d *decider) succeed() {
	switch d.ledger.Order {
	case v1alpha1.OrderStartFirst:
		d.sayf("The replacement starts afresh, and the old pod serves until it is ready.")
	case v1alpha1.OrderStopFirst:
		d.sayf("The old pod stops, and then the replacement starts afresh.")
	case v1alpha1.OrderRecreate:
		d.sayf("This is an ordered stop and start, as %s: the old pod stops, and then the replacement starts afresh.", d.ledger.Sequence.Why)
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		d.sayf("The replacement starts afresh, and the old pod hands its state over.")
	default:
		d.sayf("The pod keeps its memory and files.")
		if d.status.Sequential {
			d.status.Message += " As " + d.ledger.Sequence.Why + ", its pause includes the old pod's end and the new one's set-up."
		}
		d.status.Message += d.rescueNote()
		d.reportConnections()
		if report := d.status.Source; report != nil && report.EndedSessions > 0 {
			d.status.Message += fmt.Sprintf(" Execs, attaches and ephemeral containers that were ended: %d.", report.EndedSessions)
		}
	}
	d.end(v1alpha1.PhaseSucceeded)
}

func (d *decider) end(phase v1alpha1.Phase) {
	d.enter(phase)
	if d.Migration.Spec.DryRun {
		d.status.OnEviction = d.foreseeEviction()
	}
	d.status.Reservation = nil
	d.status.CompletionTime = new(metav1.NewTime(d.Now))
}
