package plan

import (
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/steps"
)

// copying watches the agents move the pod.
type copying struct {
	*steps.Move
	finishing  finishing
	heldCopy   heldCopy
	sequential sequential
	attempts   steps.Attempts
	placer     steps.Placer
	standby    standby
}

func (c copying) watch() {
	if c.Resumed() {
		c.finishing.begin()
		return
	} else if c.standby.rescues() {
		return
	}
	c.NoteSource()
	c.heldCopy.judge()
	source := c.Status.CurrentSource()
	// A pod on the stock runtime is deleted on its way to the commit, and a stored pod needs its node no more.
	mayBeGone := c.Status.Engine.OnStockRuntime() && !c.Status.Sequential ||
		source.State == v1alpha1.SourceStored && c.SourceGone() && !c.DeletedByOwner()
	if c.sequential.takeSalvage() || !mayBeGone && c.attempts.SourceStopped() {
		return
	}
	switch {
	case !c.placer.Stands() || c.attempts.AgentGaveUp():
	case source.State == v1alpha1.SourceCommitted:
		c.unanswered()
	case source.State == v1alpha1.SourceStored && c.Status.Sequential:
		c.sequential.takeCheckpoint()
	case c.CopyHeld():
		if !c.attempts.CancelledOrLate(c.Copied()) {
			c.heldCopy.say()
		}
	case c.attempts.TargetLeaves() || c.placer.Outdated():
	default:
		c.attempts.Await(c.Copied())
	}
}

// unanswered waits for the target, or for the source to ask it to abort.
func (c copying) unanswered() {
	if c.Ledger.Step != v1alpha1.StepUnanswered {
		c.Step(v1alpha1.StepUnanswered)
	}
	switch {
	case c.attempts.CancelledOrLate("the agent on " + c.Status.TargetNode + " to answer"):
	case c.Status.CurrentSource().Withdrawn():
		c.attempts.GiveUp(&c.Status.CurrentSource().Problems[0])
	default:
		c.heldCopy.sayTargetSilent()
	}
}
