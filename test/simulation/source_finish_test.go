package simulation

import (
	"cmp"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
)

func (s *source) thaw() {
	s.step("lift the fence")
	s.record.pod.fenced = false
	s.step("thaw the pod")
	s.captured, s.record.pod.original = false, s.record.pod.original || !s.committed()
	shim := s.record.shim()
	if shim.locked = false; shim.container == frozen {
		shim.container = running
		s.thawed()
	}
	if s.engine == v1alpha1.EngineCRIU {
		s.step("release the pod")
		if shim = s.record.shim(); shim.mode == holding {
			shim.mode = ordinary
		}
	}
}

func (s *source) finish() {
	if s.record.source == commit.SourceMoved {
		s.report.State = v1alpha1.SourceMoved
		s.publish("report Moved")
	} else if s.record.source != commit.SourceReleased {
		s.record.problem = cmp.Or(s.record.problem, unreachable.failure) // Only a broken variant has none.
		s.noteEndedContainer()
		s.report.State, s.report.Problems = v1alpha1.SourceUndone, []v1alpha1.Problem{*s.record.problem}
	}
	s.forever(func() bool {
		if !s.record.cleanedUp {
			s.removeTraces()
		}
		s.record.cleanedUp = true
		return s.put("record that it has cleaned up", s.record)
	})
	s.report.CleanedUp = true
	s.publish("report that it has cleaned up")
}

func (s *source) noteEndedContainer() {
	if !s.record.cleanedUp && s.record.problem.Reason != v1alpha1.ReasonTargetLost && s.containerEnded() {
		s.record.problem = problem(v1alpha1.ReasonPodStopped)
	}
}

func (s *source) removeTraces() {
	if s.record.source == commit.SourceReleased {
		s.release()
	}
	s.step("remove its traces")
	s.node.unstage(s.record.attempt)
	s.node.checkpoint = nil
	if s.record.source == commit.SourceMoved {
		s.retire()
		return
	}
	s.record.shim().diverted, s.record.shim().locked = false, false
}

func (s *source) retire() {
	old := s.record.pod
	s.await("see the old pod deleted", 0, func() bool {
		object := s.agent.cachedPod(old)
		return s.agent.synced && (object == nil || object.DeletionTimestamp != nil && s.replacementServes())
	})
	s.await("kill the old pod", linger, func() bool { return old.id == 0 })
	s.endFrozenCopy()
}

func (s *source) endFrozenCopy() {
	old := s.record.pod
	if shim := s.record.shim(); shim.container == frozen {
		shim.container = exited
	}
	s.await("see the old pod's sandbox gone", 0, func() bool { return old.id == 0 })
	s.step("clear the fence")
	old.fenced = false
}

func (s *source) replacementServes() bool {
	m := s.agent.current(s.record.attempt)
	return s.engine == v1alpha1.EngineCRIU || m == nil || m.Status.Retiring()
}
