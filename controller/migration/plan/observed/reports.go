package observed

import (
	"cmp"
	"slices"
	"strings"

	"drover.dev/drover/api/v1alpha1"
)

// SourceProblems returns at least one.
func SourceProblems(report v1alpha1.SourceReport) []v1alpha1.Problem {
	if len(report.Problems) == 0 {
		return []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonNodeError, "The source agent reported %s and gave no cause", report.State)}
	}
	return report.Problems
}

// MostTelling returns the first problem that is not the mere echo of another.
func MostTelling(problems []v1alpha1.Problem) *v1alpha1.Problem {
	echoes := []v1alpha1.Reason{v1alpha1.ReasonTransferFailed, v1alpha1.ReasonCancelled}
	return new(slices.MinFunc(problems, func(a, b v1alpha1.Problem) int {
		return slices.Index(echoes, a.Reason) - slices.Index(echoes, b.Reason)
	}))
}

// Resumed does not count a lost target's report that comes after the source was told to thaw.
func (f *Facts) Resumed() bool {
	return f.Status.CurrentSource().State == v1alpha1.SourceMoved ||
		f.Status.CurrentTarget().State == v1alpha1.TargetResumed && !f.Status.TargetOutOfService
}

// AgentProblems lists why either agent has given up, the source first.
func (f *Facts) AgentProblems() (problems []v1alpha1.Problem) {
	if source := f.Status.CurrentSource(); source.State == v1alpha1.SourceUndone || source.State == v1alpha1.SourceRefused {
		problem := SourceProblems(source)[0]
		// The agent keeps the deadline too, but does not know where that came from.
		if problem.Reason == v1alpha1.ReasonDeadlineExceeded {
			problem.Message = "The pod was still being copied after " + f.Allowance()
		}
		problems = append(problems, problem)
	}
	if target := f.Status.CurrentTarget(); target.State == v1alpha1.TargetAborted {
		problems = append(problems, *cmp.Or(target.Problem, v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "The agent on %s aborted", f.Status.TargetNode)))
	}
	return problems
}

// UntidyAgents names the wait for the agents that took part in a live attempt and have not cleaned up.
func (f *Facts) UntidyAgents() string {
	if !f.Live() {
		return ""
	}
	copied := f.Ledger.UndoneFrom == v1alpha1.PhaseCopying || f.Status.Retiring() && !f.Status.Sequential
	var nodes []string
	if copied && !f.Status.CurrentSource().CleanedUp && !f.Cluster.OutOfService(f.Status.SourceNode) {
		nodes = append(nodes, f.Status.SourceNode)
	}
	if target := f.Status.CurrentTarget(); target.State != "" && !target.CleanedUp && !f.Cluster.OutOfService(f.Status.TargetNode) {
		nodes = append(nodes, f.Status.TargetNode)
	}
	if nodes == nil {
		return ""
	}
	return "the agent on " + strings.Join(nodes, " and on ") + " to clean up"
}

// HandedOver reports whether the hook answered 200, and the replacement still has the state.
func (f *Facts) HandedOver() bool {
	return f.Status.CurrentSource().State == v1alpha1.SourceHandedOver && f.ReplacementProblem() == nil && !f.PeerDied()
}

// SourceCommitted reports whether the source is known to have recorded "go", and so never to have thawed.
func (f *Facts) SourceCommitted() bool {
	source := f.Status.CurrentSource()
	return source.State == v1alpha1.SourceCommitted && !source.Withdrawn() || source.State == v1alpha1.SourceMoved
}

// CopyHeld reports whether the target keeps a whole copy frozen for a source that is silent.
func (f *Facts) CopyHeld() bool { return f.Status.CurrentTarget().State == v1alpha1.TargetHeld }

// FirstPause is in milliseconds, and leaves out the move from an interim pod.
func (f *Facts) FirstPause() int64 {
	return cmp.Or(f.Status.CurrentSource().FrozenMilliseconds, f.Status.CurrentTarget().FrozenMilliseconds)
}
