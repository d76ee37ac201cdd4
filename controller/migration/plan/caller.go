package plan

import (
	"cmp"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
)

// caller is a move of a pod that has a standby. It takes its turn like any other, has the standby's PodMigration do the
// work, and repeats that one's status. If that fails before the commit, it goes on with an attempt of its own.
type caller struct {
	*steps.Move
	attempts steps.Attempts
	turn     steps.Turn
}

// meetStandby ends the Pending phase's decision, and returns true, unless the migration can go on beside the standby.
func (c caller) meetStandby() bool {
	theirs, usable := &c.Standby.Status, c.usable()
	if c.Migration.Spec.DryRun && !usable {
		return false
	}
	if c.Status.Standby = c.Standby.Name; !usable {
		c.Sayf("Waiting for the pod's standby, PodMigration %s, to make way.", c.Standby.Name)
		return true
	}
	c.Status.SourceNode, c.Status.SourcePodUID, c.Status.Engine = theirs.SourceNode, theirs.SourcePodUID, theirs.Engine
	c.Status.Sequential, c.Ledger.Sequence.Why, c.Ledger.Restarts = theirs.Sequential, theirs.Ledger.Sequence.Why, theirs.Ledger.Restarts
	c.Ledger.Priority, c.Ledger.Standby.Calls, c.Status.TargetNode = theirs.Ledger.Priority, true, theirs.TargetNode
	if c.Enter(v1alpha1.PhaseQueued); c.Migration.Spec.DryRun {
		measured := theirs.CurrentSource()
		measured.Attempt, measured.SentBytes, c.Ledger.Addresses = c.Status.Attempt, 0, theirs.Ledger.Addresses
		measured.Pause = v1alpha1.PauseReport{PredictedMilliseconds: measured.Pause.PredictedMilliseconds}
		c.Status.Source, c.Ledger.Room = &measured, theirs.TargetNode
		if setback := measured.Standby.Setback; setback != nil && setback.Reason == v1alpha1.ReasonPodNotRunning {
			measured.Standby.Setback = nil // A pod that is not ready has no checkpoints, and can still move.
		}
		if problem := cmp.Or(measured.Standby.Setback, c.Disruption()); problem != nil {
			c.attempts.Outcome.Fail(*problem)
		} else {
			c.attempts.Outcome.Succeed()
		}
	} else {
		c.Sayf("Asking for its turn.")
	}
	return true
}

func (c caller) usable() bool {
	theirs, target := &c.Standby.Status, c.Migration.Spec.TargetNode
	return c.Live() && !c.Stores() && c.Status.Attempt == 1 && (target == "" || target == theirs.TargetNode) && c.Placement.Barred[theirs.TargetNode] == nil &&
		c.ready() && theirs.Ledger.Sequence.KeepName == c.Ledger.Sequence.KeepName
}

func (c caller) ready() bool {
	theirs := c.Standby
	return theirs != nil && theirs.StandsBy() && theirs.Status.Phase == v1alpha1.PhaseStandby && theirs.Status.Ledger.Standby.Dismissal == nil
}

// follow is every later decision, for as long as the standby has the attempt.
func (c caller) follow() {
	record := &c.Ledger.Standby
	switch answered := c.Standby != nil && c.Standby.Status.Ledger.Standby.Call != nil && c.Standby.Status.Ledger.Standby.Call.UID == c.Migration.UID; {
	case answered:
		if c.Cancelled() || c.Standby.Status.Phase == v1alpha1.PhaseStandby {
			c.withdrawIfOver()
		}
		c.repeat(c.Standby.Status)
	case c.Status.Phase.Final():
		c.Step("")
	case record.Withdrawal != nil:
		c.takeBack(record.Withdrawal)
	case !c.ready():
		c.takeBack(nil)
	case c.Status.Phase == v1alpha1.PhaseQueued:
		if !c.attempts.SourceStopped() && c.turn.MayBegin() {
			c.Status.TargetPod = c.Standby.Status.TargetPod
			c.Enter(v1alpha1.PhaseCopying)
			c.Sayf("Waiting for the standby %s on %s.", c.Status.TargetPod, c.Status.TargetNode)
		}
	default:
		c.withdrawIfOver()
	}
}

func (c caller) withdrawIfOver() {
	if c.Cancelled() {
		c.Ledger.Standby.Withdrawal = steps.Cancellation()
	} else if c.Late() {
		c.Ledger.Standby.Withdrawal = v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The migration was still waiting for the standby after %s", c.Allowance())
	}
}

func (c caller) repeat(theirs v1alpha1.PodMigrationStatus) {
	own := *c.Status
	if theirs.Phase == v1alpha1.PhaseStandby {
		c.Status.Message = theirs.Message
		return
	} else if theirs.Phase == v1alpha1.PhaseFailed && theirs.Ledger.UndoneFrom != "" && theirs.Ledger.Sequence.Tries == 0 && !observed.Deleted(c.Source) {
		cause := cmp.Or(own.Ledger.Standby.Withdrawal, &theirs.Problems[0])
		if cause.Reason == v1alpha1.ReasonStandbyDismissed || cause.Reason == v1alpha1.ReasonCancelled && !c.Cancelled() {
			cause = nil
		}
		c.takeBack(cause)
		return
	}
	*c.Status = *theirs.DeepCopy()
	c.Status.Policy, c.Status.Standby, c.Status.StartTime, c.Status.Deadline, c.Status.Reservation = own.Policy, own.Standby, own.StartTime, own.Deadline, nil
	c.Ledger.Standby, c.Ledger.Budgets = own.Ledger.Standby, own.Ledger.Budgets
}

// takeBack follows an attempt that the standby has not made, or has undone. Without a cause another simply follows.
func (c caller) takeBack(cause *v1alpha1.Problem) {
	c.Ledger.Standby, c.Ledger.Cause, c.Ledger.UndoneFrom = v1alpha1.Standing{}, nil, ""
	if c.attempts.Deadline.LeaveQueue(); cause == nil {
		c.attempts.Next()
	} else {
		c.attempts.Conclude(*cause)
	}
}
