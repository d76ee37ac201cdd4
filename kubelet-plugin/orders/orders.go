// Package orders reads from a PodMigration what it asks of a node's agent. It
// does no I/O, so the simulation decides with the same functions as the agent.
//
// A nil PodMigration is one that is gone, or no longer names the node.
package orders

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// Running reports whether the attempt with that number has not ended.
func Running(m *v1alpha1.PodMigration, attempt int32) bool {
	return m != nil && m.Status.Attempt == attempt && !m.Status.Phase.Final()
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
	case !Running(m, attempt) || m.Status.Phase != v1alpha1.PhaseCopying:
		return givenUp(), true
	case m.Status.CurrentSource().State == v1alpha1.SourceUndone:
		return TargetObjection(m, attempt), true
	}
	return nil, false
}

// CheckpointNeeded reports whether the checkpoint that an attempt stored may still be restored.
func CheckpointNeeded(m *v1alpha1.PodMigration, attempt int32) bool {
	givenBack, _ := Taken(m, attempt)
	return m != nil && !m.Status.Phase.Final() && givenBack == nil
}

// SourceObjection returns why the source must stop copying, or nil. pod is the
// old pod, if the node knows it.
func SourceObjection(m *v1alpha1.PodMigration, attempt int32, pod *corev1.Pod) *v1alpha1.Problem {
	if aborted, known := Verdict(m, attempt); known {
		return aborted
	}
	if !Running(m, attempt) || m.Status.Phase != v1alpha1.PhaseCopying {
		return givenUp()
	}
	if pod != nil && pod.DeletionTimestamp != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "pod %s was deleted", pod.Name)
	}
	return nil
}

// TargetObjection returns why the target must abort unless it has resumed, or nil.
func TargetObjection(m *v1alpha1.PodMigration, attempt int32) *v1alpha1.Problem {
	if !Running(m, attempt) {
		return givenUp()
	}
	source := m.Status.CurrentSource()
	switch {
	case m.Status.Phase != v1alpha1.PhaseUndoing && source.State != v1alpha1.SourceUndone:
		return nil
	case len(source.Problems) > 0:
		return &source.Problems[0]
	}
	return givenUp()
}

func givenUp() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the controller gave the attempt up")
}
