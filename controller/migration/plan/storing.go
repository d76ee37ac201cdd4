package plan

import (
	"fmt"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

// storing takes a pod to the snapshot store. It is the first attempt of a sequential move, without a target.
type storing struct {
	*steps.Move
	attempts   steps.Attempts
	sequential sequential
	outcome    steps.Outcome
}

func (s storing) prepare() {
	if s.attempts.SourceStopped() || s.attempts.SourceRestarted() || s.attempts.AgentGaveUp() || s.attempts.CancelledOrLate("the snapshot to be set up") {
		return
	}
	needs, problem := s.Needs()
	if s.attempts.StoppedBy(problem) {
		return
	}
	s.NoteSource()
	s.Status.Snapshot = v1alpha1.MigrationName("snapshot", s.Source.Name, fmt.Sprint(s.Migration.UID, s.Status.Attempt))
	s.Action, s.Pod = action.OpenSnapshot, replacement.Stored(s.Migration, s.Source, needs.Origin)
}

func (s storing) watch() {
	s.NoteSource()
	report := s.Status.CurrentSource()
	running, frozen := report.State == v1alpha1.SourceSnapshotted, report.State == v1alpha1.SourceStored
	// A pod that is in the store needs its node no more.
	mayBeGone := running || frozen && !s.DeletedByOwner()
	switch {
	case !mayBeGone && s.attempts.SourceStopped() || s.attempts.AgentGaveUp():
	case s.Snapshot == nil || s.Snapshot.DeletionTimestamp != nil:
		s.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonCancelled, "PodSnapshot %s was deleted", s.Status.Snapshot))
	case !running && !frozen:
		s.attempts.Await("the agent on " + s.Status.SourceNode + " to store the pod")
	case !s.Ledger.Storing.Verified:
		s.Action = action.VerifySnapshot
	case frozen:
		s.sequential.takeCheckpoint()
	case !s.Snapshot.Status.Ready:
		s.Action = action.KeepSnapshot
	default:
		s.Status.TargetPod, s.Status.StoreAccess, s.Status.FrozenMilliseconds = "", nil, report.FrozenMilliseconds
		s.outcome.Succeed()
	}
}
