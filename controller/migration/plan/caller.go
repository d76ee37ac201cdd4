package plan

import (
	"cmp"

	"drover.dev/drover/api/v1alpha1"
)

// caller is a move of a pod that has a standby. It takes its turn like any other, has the standby's PodMigration do the
// work, and repeats that one's status. If that fails before the commit, it goes on with an attempt of its own.
type caller struct {
	*move
	attempts attempts
	turn     turn
}

// calls reports whether m wants the standby to go on now. m may be nil.
func calls(m, standby *v1alpha1.PodMigration) bool {
	return m != nil && m.Status.Delegates() && m.Status.Standby == standby.Name && m.Status.Phase != v1alpha1.PhaseQueued && m.Status.Ledger.Standby.Withdrawal == nil
}

// meetStandby ends the Pending phase's decision, and returns true, unless the migration can go on beside the standby.
func (c caller) meetStandby() bool {
	theirs, usable := &c.Standby.Status, c.usable()
	if c.Migration.Spec.DryRun && !usable {
		return false
	}
	if c.status.Standby = c.Standby.Name; !usable {
		c.sayf("Waiting for the pod's standby, PodMigration %s, to make way.", c.Standby.Name)
		return true
	}
	c.status.SourceNode, c.status.SourcePodUID, c.status.Engine = theirs.SourceNode, theirs.SourcePodUID, theirs.Engine
	c.status.Sequential, c.ledger.Sequence.Why, c.ledger.Restarts = theirs.Sequential, theirs.Ledger.Sequence.Why, theirs.Ledger.Restarts
	c.ledger.Priority, c.ledger.Standby.Calls, c.status.TargetNode = theirs.Ledger.Priority, true, theirs.TargetNode
	if c.enter(v1alpha1.PhaseQueued); c.Migration.Spec.DryRun {
		measured := theirs.CurrentSource()
		measured.Attempt, measured.SentBytes, c.ledger.Addresses = c.status.Attempt, 0, theirs.Ledger.Addresses
		measured.Pause = v1alpha1.PauseReport{PredictedMilliseconds: measured.Pause.PredictedMilliseconds}
		c.status.Source, c.ledger.Room = &measured, theirs.TargetNode
		if setback := measured.Standby.Setback; setback != nil && setback.Reason == v1alpha1.ReasonPodNotRunning {
			measured.Standby.Setback = nil // A pod that is not ready has no checkpoints, and can still move.
		}
		if problem := cmp.Or(measured.Standby.Setback, c.disruption()); problem != nil {
			c.attempts.outcome.fail(*problem)
		} else {
			c.attempts.outcome.succeed()
		}
	} else {
		c.sayf("Asking for its turn.")
	}
	return true
}

func (c caller) usable() bool {
	theirs, target := &c.Standby.Status, c.Migration.Spec.TargetNode
	return c.live() && !c.stores() && c.status.Attempt == 1 && (target == "" || target == theirs.TargetNode) && c.Placement.Barred[theirs.TargetNode] == nil &&
		c.ready() && theirs.Ledger.Sequence.KeepName == c.ledger.Sequence.KeepName
}

func (c caller) ready() bool {
	theirs := c.Standby
	return theirs != nil && theirs.StandsBy() && theirs.Status.Phase == v1alpha1.PhaseStandby && theirs.Status.Ledger.Standby.Dismissal == nil
}

// follow is every later decision, for as long as the standby has the attempt.
func (c caller) follow() {
	record := &c.ledger.Standby
	switch answered := c.Standby != nil && c.Standby.Status.Ledger.Standby.Call != nil && c.Standby.Status.Ledger.Standby.Call.UID == c.Migration.UID; {
	case answered:
		if c.cancelled() || c.Standby.Status.Phase == v1alpha1.PhaseStandby {
			c.withdrawIfOver()
		}
		c.repeat(c.Standby.Status)
	case c.status.Phase.Final():
		c.step("")
	case record.Withdrawal != nil:
		c.takeBack(record.Withdrawal)
	case !c.ready():
		c.takeBack(nil)
	case c.status.Phase == v1alpha1.PhaseQueued:
		if !c.attempts.sourceStopped() && c.turn.mayBegin() {
			c.status.TargetPod = c.Standby.Status.TargetPod
			c.enter(v1alpha1.PhaseCopying)
			c.sayf("Waiting for the standby %s on %s.", c.status.TargetPod, c.status.TargetNode)
		}
	default:
		c.withdrawIfOver()
	}
}

func (c caller) withdrawIfOver() {
	if c.cancelled() {
		c.ledger.Standby.Withdrawal = cancellation()
	} else if c.late() {
		c.ledger.Standby.Withdrawal = v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The migration was still waiting for the standby after %s", c.allowance())
	}
}

func (c caller) repeat(theirs v1alpha1.PodMigrationStatus) {
	own := *c.status
	if theirs.Phase == v1alpha1.PhaseStandby {
		c.status.Message = theirs.Message
		return
	} else if theirs.Phase == v1alpha1.PhaseFailed && theirs.Ledger.UndoneFrom != "" && theirs.Ledger.Sequence.Tries == 0 && !deleted(c.Source) {
		cause := cmp.Or(own.Ledger.Standby.Withdrawal, &theirs.Problems[0])
		if cause.Reason == v1alpha1.ReasonStandbyDismissed || cause.Reason == v1alpha1.ReasonCancelled && !c.cancelled() {
			cause = nil
		}
		c.takeBack(cause)
		return
	}
	*c.status = *theirs.DeepCopy()
	c.status.Policy, c.status.Standby, c.status.StartTime, c.status.Deadline, c.status.Reservation = own.Policy, own.Standby, own.StartTime, own.Deadline, nil
	c.ledger.Standby, c.ledger.Budgets = own.Ledger.Standby, own.Ledger.Budgets
}

// takeBack follows an attempt that the standby has not made, or has undone. Without a cause another simply follows.
func (c caller) takeBack(cause *v1alpha1.Problem) {
	c.ledger.Standby, c.ledger.Cause, c.ledger.UndoneFrom = v1alpha1.Standing{}, nil, ""
	if c.attempts.deadline.leaveQueue(); cause == nil {
		c.attempts.next()
	} else {
		c.attempts.conclude(*cause)
	}
}
