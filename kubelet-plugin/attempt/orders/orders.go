// Package orders reads from a PodMigration what it asks of a node's agent. It
// does no I/O, so the simulation decides with the same functions as the agent.
//
// A nil PodMigration is one that is gone, or no longer names the node.
package orders

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
)

// Running reports whether the attempt with that number has not ended.
func Running(m *v1alpha1.PodMigration, attempt int32) bool {
	return m != nil && m.Status.Attempt == attempt && !m.Status.Over()
}

// Verdict reads the target's answer to an attempt. A known verdict without a
// problem means that the target has resumed the pod.
func Verdict(m *v1alpha1.PodMigration, attempt int32) (aborted *v1alpha1.Problem, known bool) {
	if m == nil || m.Status.Attempt < attempt {
		return nil, false
	}
	switch target := m.Status.CurrentTarget(); {
	case m.Status.Attempt > attempt:
		return v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the target aborted"), true
	case target.State == v1alpha1.TargetResumed && !m.Status.TargetOutOfService:
		return nil, true
	case target.State == v1alpha1.TargetAborted:
		return cmp.Or(target.Problem, v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the target aborted")), true
	case m.Status.TargetOutOfService:
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "node %s was declared out of service before it answered", m.Status.TargetNode), true
	}
	return nil, false
}

// Taken reads the controller's answer to the checkpoint that an attempt stored. A
// known answer without a problem means that the old pod must never run again.
func Taken(m *v1alpha1.PodMigration, attempt int32) (givenBack *v1alpha1.Problem, known bool) {
	switch {
	case m == nil:
		return nil, false
	case m.Status.Checkpoint != nil && m.Status.Checkpoint.Attempt == attempt:
		return nil, true
	// Any other move stores a checkpoint only because it is being undone.
	case !Running(m, attempt) || m.Status.Sequential && m.Status.Phase != v1alpha1.PhaseCopying:
		return GivenUp(), true
	case m.Status.CurrentSource().State == v1alpha1.SourceUndone:
		return sourceProblem(m), true
	}
	return nil, false
}

// CheckpointNeeded reports whether the checkpoint that an attempt stored may still be restored.
func CheckpointNeeded(m *v1alpha1.PodMigration, attempt int32) bool {
	givenBack, _ := Taken(m, attempt)
	return m != nil && !m.Status.Phase.Final() && givenBack == nil && !m.Status.FromStore()
}

// SourceObjection returns why the source must stop copying, or nil. pod is the
// old pod, if the node knows it.
func SourceObjection(m *v1alpha1.PodMigration, attempt int32, pod *corev1.Pod) *v1alpha1.Problem {
	if aborted, known := Verdict(m, attempt); known {
		return aborted
	}
	if !Running(m, attempt) || m.Status.Phase != v1alpha1.PhaseCopying && m.Status.Phase != v1alpha1.PhaseStandby {
		return GivenUp()
	}
	if dismissal := m.Status.Ledger.Standby.Dismissal; dismissal != nil {
		return dismissal
	}
	if pod != nil && pod.DeletionTimestamp != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "pod %s was deleted", pod.Name)
	}
	return nil
}

// ForTarget returns the event that the target must take in, and why if that may abort the attempt.
func ForTarget(m *v1alpha1.PodMigration, attempt int32) (event commit.TargetEvent, cause *v1alpha1.Problem, ordered bool) {
	if !Running(m, attempt) {
		return commit.CalledOff, GivenUp(), true // A cache can be behind the journal.
	}
	status, source := &m.Status, m.Status.CurrentSource()
	undoing := status.Phase == v1alpha1.PhaseUndoing
	switch {
	case source.State == v1alpha1.SourceUndone, status.TargetOutOfService, status.HeldCopy == v1alpha1.HeldCopyDiscard, undoing && status.Sequential:
		return commit.TargetGivesUp, sourceProblem(m), true
	case status.HeldCopy == v1alpha1.HeldCopyResume:
		return commit.HeardGo, nil, true
	case source.Withdrawn():
		return commit.TargetGivesUp, sourceProblem(m), true
	}
	return commit.CalledOff, GivenUp(), undoing
}

func sourceProblem(m *v1alpha1.PodMigration) *v1alpha1.Problem {
	if problems := m.Status.CurrentSource().Problems; len(problems) > 0 {
		return &problems[0]
	}
	return GivenUp()
}

// GivenUp is the cause where the PodMigration names no other.
func GivenUp() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the controller gave the attempt up")
}
