package simulation

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/plan"
	"drover.dev/drover/kubelet-plugin/commit"
)

// variant is the product, or the product broken on purpose.
type variant struct {
	sourceStep func(commit.SourceState, commit.SourceEvent) (commit.SourceState, []commit.Action)
	targetStep func(commit.TargetState, commit.TargetEvent) (commit.TargetState, []commit.Action)
	decide     func(plan.World) plan.Decision

	// These break what is done around the decisions.
	sendGoUnrecorded, resumeBeforeRecording, noFence, noLastFiles, startWithoutPlan bool
}

var product = variant{sourceStep: commit.SourceState.Step, targetStep: commit.TargetState.Step, decide: plan.Decide}

// mishearing makes a source in one state take an event for another.
func mishearing(state commit.SourceState, event, as commit.SourceEvent) func(*variant) {
	return func(v *variant) {
		v.sourceStep = func(s commit.SourceState, e commit.SourceEvent) (commit.SourceState, []commit.Action) {
			if s == state && e == event {
				e = as
			}
			return s.Step(e)
		}
	}
}

// deciding changes each of the controller's decisions.
func deciding(change func(*plan.World, *plan.Decision)) func(*variant) {
	return func(v *variant) {
		v.decide = func(world plan.World) plan.Decision {
			decision := plan.Decide(world)
			change(&world, &decision)
			return decision
		}
	}
}

func TestCheckersCatchBrokenVariants(t *testing.T) {
	caught := map[string]bool{}
	for _, broken := range []struct {
		guarantee, defect string
		apply             func(*variant)
	}{
		{"OneCopy", "the source sends go before it records it", func(v *variant) { v.sendGoUnrecorded = true }},
		{"OneCopy", "the target resumes before it records it", func(v *variant) { v.resumeBeforeRecording = true }},
		{"OneCopy", "the source takes silence for an abort", mishearing(commit.SourceGo, commit.NoAnswer, commit.HeardAborted)},
		{"OneCopy", "a restarted source thaws after go", mishearing(commit.SourceGo, commit.SourceRestarted, commit.HeardAborted)},
		{"OneCopy", "the old pod is not fenced", func(v *variant) { v.noFence = true }},
		{"OneCopy", "the target resumes without go", func(v *variant) {
			v.targetStep = func(s commit.TargetState, e commit.TargetEvent) (commit.TargetState, []commit.Action) {
				if next, actions := s.Step(e); next != commit.TargetHeld {
					return next, actions
				}
				return commit.TargetHeld.Step(commit.HeardGo)
			}
		}},
		{"UndoUntilCommit", "the source takes silence for a resume", mishearing(commit.SourceGo, commit.NoAnswer, commit.HeardResumed)},
		{"UndoUntilCommit", "the controller deletes the old pod too early", deciding(func(world *plan.World, d *plan.Decision) {
			if d.Status.Phase == v1alpha1.PhaseCopying && world.Source != nil {
				d.Action = plan.DeleteSource
			}
		})},
		{"WholeBeforeResume", "the files are not sent again in the pause", func(v *variant) { v.noLastFiles = true }},
		{"WholeBeforeResume", "the controller clears up without a verdict", deciding(func(_ *plan.World, d *plan.Decision) {
			if d.Status.Phase == v1alpha1.PhaseUndoing {
				d.Status.Ledger.Step = v1alpha1.StepCleaning
			}
		})},
		{"NoSilentColdStart", "the shim starts a replacement without its agent's plan", func(v *variant) { v.startWithoutPlan = true }},
		{"NoSilentColdStart", "a handoff has no reason", deciding(func(_ *plan.World, d *plan.Decision) { d.Status.Reason = "" })},
		{"NothingLeftBehind", "the controller forgets the replacement", deciding(func(world *plan.World, d *plan.Decision) {
			if d.Action == plan.DeleteReplacement {
				world.Replacement = nil
				*d = plan.Decide(*world)
			}
		})},
		{"OutOfTheWay", "the moved pod keeps its annotation", deciding(func(_ *plan.World, d *plan.Decision) {
			if d.Action == plan.TidyReplacement {
				d.Action, d.Status.Phase = plan.None, v1alpha1.PhaseSucceeded
			}
		})},
		{"StateIsKept", "a source that lost its copy tells the target to abort", mishearing(commit.SourceCopying, commit.CopyLost, commit.SourceRestarted)},
		{"StateIsKept", "a source thaws a pod that it has deleted", mishearing(commit.SourceGo, commit.Salvaged, commit.HeardAborted)},
		{"StateIsKept", "the deadline discards a whole copy", deciding(func(_ *plan.World, d *plan.Decision) {
			if d.Status.Phase == v1alpha1.PhaseUndoing && d.Status.HeldCopy == "" {
				d.Status.HeldCopy = v1alpha1.HeldCopyDiscard
			}
		})},
		{"StateIsKept", "Auto restarts any pod", func(v *variant) {
			v.decide = func(world plan.World) plan.Decision {
				world.Migration = world.Migration.DeepCopy()
				world.Migration.Spec.AllowRestart = true
				return plan.Decide(world)
			}
		}},
		{"OneCopy", "a whole copy resumes while its source may live", deciding(func(_ *plan.World, d *plan.Decision) {
			if d.Status.CurrentTarget().State == v1alpha1.TargetHeld {
				d.Status.HeldCopy = v1alpha1.HeldCopyResume
			}
		})},
		{"EndsByItself", "the controller has no deadline", deciding(func(world *plan.World, d *plan.Decision) {
			if cause := d.Status.Ledger.Cause; cause != nil && cause.Reason == v1alpha1.ReasonDeadlineExceeded {
				d.Status = world.Migration.Status
			}
		})},
	} {
		caught[broken.guarantee] = true
		t.Run(broken.defect, func(t *testing.T) {
			s := newSimulator(t)
			broken.apply(&s.variant)
			for seed := range uint64(50_000) {
				if w := s.explore(seed); w.breaks(broken.guarantee) {
					t.Logf("seed %d:\n%s", seed, s.shrink(w.schedule, broken.guarantee).scenario())
					return
				}
			}
			t.Errorf("%s did not notice", broken.guarantee)
		})
	}
	require.False(t, slices.ContainsFunc(checkers, func(c checker) bool { return !caught[c.name] }), "a checker has no broken variant")
}
