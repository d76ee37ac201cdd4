package plan

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

const (
	// schedulerPatience is how long a pod that is short of time waits for a node all the same.
	schedulerPatience = 2 * time.Second
	// suspensionLead is how long before its time is up a pod without a node is suspended, besides what its size takes.
	suspensionLead = 90 * time.Second
)

// storing takes a pod to the snapshot store. It is the first attempt of a sequential move, without a target.
type storing struct {
	*move
	attempts   attempts
	sequential sequential
	outcome    outcome
}

// stores reports whether the attempt takes the pod to the store.
func (f *facts) stores() bool { return f.ledger.Storing.Mode != "" && f.status.Checkpoint == nil }

// maySuspend reports whether the store can take a pod that no node does.
func (f *facts) maySuspend() bool {
	m := f.Migration
	return m.Spec.Store == v1alpha1.StoreSuspendIfNoRoom && f.HasStore && f.live() && f.ledger.Storing.Mode == "" &&
		!m.Spec.DryRun && !f.cancelled() && !f.overdue()
}

// mustSuspend reports whether a longer wait for a node could leave too little time for that.
func (f *facts) mustSuspend() bool {
	due, lead := f.Migration.Due(), suspensionLead+time.Duration(f.status.CurrentSource().StagedBytes()/slowestLoadRate)*time.Second
	return f.maySuspend() && f.waited(schedulerPatience) && !due.IsZero() && due.Sub(f.Now) < lead
}

// volumeAhead is for a pod that runs on after its state was taken. annotations may allow it too.
func volumeAhead(pod *corev1.Pod, annotations map[string]string) *v1alpha1.Problem {
	if len(replacement.SharedMounts(pod)) == 0 || allow.Of(pod.Annotations).Has(allow.VolumeAhead) || allow.Of(annotations).Has(allow.VolumeAhead) {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume,
		"The pod can write to a volume, which would be ahead of the memory in a snapshot or a standby (%s)", allow.VolumeAhead.Hint())
}

func (s storing) prepare() {
	if s.attempts.sourceStopped() || s.attempts.sourceRestarted() || s.attempts.agentGaveUp() || s.attempts.cancelledOrLate("the snapshot to be set up") {
		return
	}
	needs, problem := s.needs()
	if s.attempts.stoppedBy(problem) {
		return
	}
	s.noteSource()
	s.status.Snapshot = v1alpha1.MigrationName("snapshot", s.Source.Name, fmt.Sprint(s.Migration.UID, s.status.Attempt))
	s.action, s.pod = OpenSnapshot, replacement.Stored(s.Migration, s.Source, needs.Origin)
}

func (s storing) watch() {
	s.noteSource()
	report := s.status.CurrentSource()
	running, frozen := report.State == v1alpha1.SourceSnapshotted, report.State == v1alpha1.SourceStored
	// A pod that is in the store needs its node no more.
	mayBeGone := running || frozen && !s.deletedByOwner()
	switch {
	case !mayBeGone && s.attempts.sourceStopped() || s.attempts.agentGaveUp():
	case s.Snapshot == nil || s.Snapshot.DeletionTimestamp != nil:
		s.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonCancelled, "PodSnapshot %s was deleted", s.status.Snapshot))
	case !running && !frozen:
		s.attempts.await("the agent on " + s.status.SourceNode + " to store the pod")
	case !s.ledger.Storing.Verified:
		s.action = VerifySnapshot
	case frozen:
		s.sequential.takeCheckpoint()
	case !s.Snapshot.Status.Ready:
		s.action = KeepSnapshot
	default:
		s.status.TargetPod, s.status.StoreAccess, s.status.FrozenMilliseconds = "", nil, report.FrozenMilliseconds
		s.outcome.succeed()
	}
}
