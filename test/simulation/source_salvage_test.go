package simulation

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/orders"
)

func (s *source) afterAbort() commit.SourceEvent {
	switch deleted, known := s.isDeleted(); {
	case !known:
		s.salvage()
		s.pause = min(2*s.pause+time.Second, time.Minute)
		s.await("ask again whether the old pod is deleted", s.pause, never)
		return commit.NoAnswer
	case !deleted:
		return commit.HeardAborted
	case !s.salvage():
		s.record.problem = problem(v1alpha1.ReasonPodStopped)
		return commit.HeardAborted
	}
	s.record.deleted = true
	return commit.Salvaged
}

// isDeleted is deletedForCommit.
func (s *source) isDeleted() (deleted, known bool) {
	if !s.mayHaveDeleted {
		return false, true
	}
	known = s.request("read whether the old pod is deleted", fails, func() bool {
		object := s.record.pod.object
		deleted = v1alpha1.DeletedForCommit(object) || object == nil && s.node.checkpoint != nil
		return true
	})
	if !known {
		return s.record.deleted, s.record.deleted
	}
	return deleted, true
}

func (s *source) salvage() bool {
	if s.node.checkpoint == nil {
		s.await("store the checkpoint", 0, func() bool { return s.agent.synced })
		if last := s.record.pod.ranUntil; !s.containerEnded() {
			s.node.checkpoint, s.salvaged = &snapshot{last, last, last}, true
		}
	}
	return s.node.checkpoint != nil
}

func (s *source) offerCheckpoint() commit.SourceEvent {
	attempt, offer := s.record.attempt, s.report
	offer.State, offer.Problems = v1alpha1.SourceStored, []v1alpha1.Problem{*s.record.problem}
	s.publishOnce("report Stored", attempt, setSource(offer))
	s.pause = min(2*s.pause+time.Second, time.Minute)
	s.await("see the checkpoint taken", s.pause, func() bool { _, known := orders.Taken(s.agent.latest(), attempt); return known })
	m, read := s.fetch()
	switch givenBack, known := orders.Taken(m, attempt); {
	case read && m == nil, known && givenBack == nil:
		return commit.HeardTaken
	case known:
		s.record.problem = givenBack
		return commit.HeardAborted
	}
	s.await("offer the checkpoint again", s.pause, never)
	return commit.NoAnswer
}

func (s *source) fetch() (m *v1alpha1.PodMigration, read bool) {
	read = s.request("read the PodMigration", fails, func() bool { m = s.api.migration; return true })
	return m, read
}

// release is vacate and awaitCheckpointUnneeded.
func (s *source) release() {
	s.await("see the old pod deleted", 0, func() bool {
		object := s.agent.cachedPod(s.record.pod)
		return s.agent.synced && (object == nil || object.DeletionTimestamp != nil)
	})
	s.endFrozenCopy()
	s.forever(func() bool {
		m, read := s.fetch()
		return read && !orders.CheckpointNeeded(m, s.record.attempt)
	})
}
