package simulation

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/orders"
)

const (
	linger         = 2 * time.Second
	answerPatience = 15 * time.Second
	stockGrace     = v1alpha1.CommitGraceSeconds * time.Second
)

// source is the agent's.
type source struct {
	*process
	record          record
	report          v1alpha1.SourceReport
	mayHaveDeleted  bool
	unansweredSince time.Time
	cannotCommit    *v1alpha1.Problem
	// pause is the wait between two tries at learning the verdict.
	pause time.Duration
}

func problem(reason v1alpha1.Reason) *v1alpha1.Problem { return &v1alpha1.Problem{Reason: reason} }

func (a *agent) serveSource(p *process, attempt int32) {
	m := a.current(attempt)
	if m == nil {
		return
	}
	s := &source{process: p, record: record{attempt: attempt, pod: a.old()}, report: m.Status.CurrentSource()}
	if s.report.State == "" {
		if s.preflight(); s.report.State == v1alpha1.SourceRefused {
			s.decline("report its refusal")
			return
		}
		s.publish("report its preflight")
	}
	if s.report.State != v1alpha1.SourceChecked {
		return
	}
	p.await("see the phase Copying or Undoing", 0, func() bool {
		m = a.current(attempt)
		return m == nil || m.Status.Phase == v1alpha1.PhaseCopying || m.Status.Phase == v1alpha1.PhaseUndoing
	})
	if m != nil {
		a.moving++
		s.move(m)
		a.moving--
	}
}

func (s *source) preflight() {
	s.report = v1alpha1.SourceReport{Attempt: s.record.attempt, State: v1alpha1.SourceChecked, Engine: s.engine}
	refusal := s.findSource()
	if refusal == nil && s.try("inspect the pod", fails) != 0 {
		refusal = problem(v1alpha1.ReasonUnsupportedSocket)
	}
	if refusal != nil {
		s.report.State, s.report.CleanedUp, s.report.Problems = v1alpha1.SourceRefused, true, []v1alpha1.Problem{*refusal}
	}
}

func (s *source) findSource() *v1alpha1.Problem {
	switch old := s.record.pod; {
	case !s.request("read the old pod", fails, func() bool { return true }):
		return problem(v1alpha1.ReasonNodeError)
	case old.object == nil:
		return problem(v1alpha1.ReasonPodStopped)
	case !old.up():
		return problem(v1alpha1.ReasonPodNotRunning)
	}
	return nil
}

func (s *source) move(m *v1alpha1.PodMigration) {
	if cause := s.begin(m); cause != nil {
		s.report.State, s.report.CleanedUp, s.report.Problems = v1alpha1.SourceUndone, true, []v1alpha1.Problem{*cause}
		s.decline("report that it never began")
		return
	}
	event := commit.BothHeld
	if s.record.problem = s.copy(m); s.record.problem != nil {
		event = commit.SourceGivesUp
	}
	s.run(event)
}

func (s *source) begin(m *v1alpha1.PodMigration) *v1alpha1.Problem {
	if cause := s.objection(); cause != nil {
		return cause
	}
	if cause := s.findSource(); cause != nil {
		return cause
	}
	s.record.sandbox, s.record.peer, s.record.source = s.record.pod.id, s.nodeNamed(m.Status.TargetNode), commit.SourceCopying
	s.record.restarts = s.record.pod.restarts
	if !s.put("record Copying", s.record) {
		return problem(v1alpha1.ReasonNodeError)
	}
	return nil
}

func (s *source) decline(action string) {
	s.record = record{attempt: s.record.attempt, source: commit.SourceUndone, problem: &s.report.Problems[0], cleanedUp: true}
	s.persist()
	s.publish(action)
}

func (s *source) repeatDecline() {
	s.await("see the PodMigration", 0, func() bool { return s.agent.synced })
	if m := s.agent.current(s.record.attempt); m != nil && !m.Status.CurrentSource().CleanedUp {
		s.report.State, s.report.CleanedUp, s.report.Problems = v1alpha1.SourceUndone, true, []v1alpha1.Problem{*s.record.problem}
		s.publish("report again that it never began")
	}
}

func (s *source) objection() *v1alpha1.Problem {
	return orders.SourceObjection(s.agent.latest(), s.record.attempt, s.agent.cachedPod(s.record.pod))
}

func (a *agent) recoverSource(p *process, r record) {
	s := &source{process: p, record: r, report: v1alpha1.SourceReport{Attempt: r.attempt, Engine: a.engine}}
	if r.pod == nil {
		s.repeatDecline()
		return
	}
	event := commit.SourceRestarted
	s.mayHaveDeleted = a.engine == v1alpha1.EngineKubelet
	if r.source == commit.SourceCopying {
		if s.record.problem = a.restarted(); s.copyLost() {
			event = commit.CopyLost
		}
	}
	s.run(event)
}

func (s *source) copyLost() bool { return s.record.pod.fenced && s.containerEnded() }

func (s *source) run(event commit.SourceEvent) {
	for {
		next, actions := s.variant.sourceStep(s.record.source, event)
		if s.record.cleanedUp {
			actions = nil
		}
		if next == commit.SourceUndone {
			s.givenUp = s.record.attempt
		}
		if next != s.record.source {
			if s.record.source = next; next != commit.SourceGo || !s.variant.sendGoUnrecorded {
				s.persist()
			}
		}
		for _, action := range actions {
			switch action {
			case commit.SendGo:
				event = s.sendGo()
			case commit.OfferCheckpoint:
				event = s.offerCheckpoint()
			case commit.SendAbort:
				s.abort(s.record.problem)
			case commit.Thaw:
				s.thaw()
			}
		}
		if next.Final() {
			s.finish()
			return
		}
	}
}

var recording = map[commit.SourceState]string{
	commit.SourceGo: "record Go", commit.SourceMoved: "record Moved", commit.SourceUndone: "record Undone",
	commit.SourceStored: "record Stored", commit.SourceReleased: "record Released",
}

func (s *source) persist() {
	if !s.put(recording[s.record.source], s.record) && s.record.source == commit.SourceGo && !s.copyLost() {
		s.cannotCommit, s.givenUp = problem(v1alpha1.ReasonNodeError), s.record.attempt
	}
}

func (s *source) sendGo() commit.SourceEvent {
	aborted, known := orders.Verdict(s.agent.latest(), s.record.attempt)
	if !known {
		verdict := s.askTarget()
		if verdict.failure != nil {
			return s.noAnswer()
		}
		aborted = verdict.aborted
	}
	if aborted != nil {
		s.record.problem = aborted
		return s.afterAbort()
	}
	return commit.HeardResumed
}

const anyMishap = fails | unanswered | late | repeated

func (s *source) askTarget() answer {
	if s.cannotCommit == nil && s.engine == v1alpha1.EngineKubelet && !s.record.deleted {
		verdict := s.call(message{"ask for a verdict", "be asked for a verdict", anyMishap, verdictTimeout, (*target).ask}, never)
		if verdict.decided || verdict.failure != nil {
			return verdict
		}
		s.mayHaveDeleted = true
		s.record.deleted = s.request("delete the old pod", fails|unanswered, func() bool {
			s.deletedForCommit = true
			s.record.pod.delete(stockGrace)
			return true
		})
		if !s.record.deleted {
			return unreachable
		}
	}
	if s.cannotCommit != nil {
		return s.abort(s.cannotCommit)
	}
	return s.call(message{"send go", "hear go", anyMishap, verdictTimeout, (*target).commit}, never)
}

func (s *source) abort(cause *v1alpha1.Problem) answer {
	return s.call(message{"send an abort", "hear an abort", anyMishap, verdictTimeout, func(t *target, p *process) answer {
		t.step(p, commit.TargetGivesUp, cause)
		return t.verdict(p)
	}}, never)
}

func (s *source) noAnswer() commit.SourceEvent {
	attempt := s.record.attempt
	if s.unansweredSince.IsZero() {
		s.unansweredSince = s.time()
	} else if s.time().Sub(s.unansweredSince) > answerPatience {
		s.expectAbort()
	}
	committed := s.report
	if committed.State = v1alpha1.SourceCommitted; s.cannotCommit != nil {
		committed.Problems = []v1alpha1.Problem{*s.cannotCommit}
	}
	if s.report.State != committed.State || s.report.Withdrawn() != committed.Withdrawn() {
		if s.publishOnce("report Committed", attempt, setSource(committed)) {
			s.report = committed
		}
	}
	if s.agent.current(attempt) == nil && s.record.pod.id == 0 && s.confirmOver(attempt) {
		s.record.problem = problem(v1alpha1.ReasonPodStopped)
		return commit.HeardAborted
	}
	s.pause = min(2*s.pause+time.Second, time.Minute)
	s.await("try again for the verdict", s.pause, func() bool { _, known := orders.Verdict(s.agent.latest(), attempt); return known })
	return commit.NoAnswer
}

func (s *source) expectAbort() {
	if s.cannotCommit != nil || s.containerEnded() || s.record.deleted && s.node.checkpoint != nil {
		return
	}
	if deleted, known := s.isDeleted(); deleted || !known {
		s.record.deleted = deleted
		s.salvage()
	} else {
		s.cannotCommit, s.givenUp = unreachable.failure, s.record.attempt
	}
}

func (s *source) publish(action string) {
	s.process.publish(action, s.record.attempt, setSource(s.report))
}

func setSource(report v1alpha1.SourceReport) func(*v1alpha1.PodMigrationStatus) bool {
	return func(status *v1alpha1.PodMigrationStatus) bool {
		// This is the CRD's rule.
		old := status.CurrentSource()
		final := old.State == v1alpha1.SourceRefused || old.State == v1alpha1.SourceMoved || old.State == v1alpha1.SourceUndone
		if final && (report.State != old.State || old.CleanedUp && !report.CleanedUp) {
			return false
		}
		status.Source = &report
		return true
	}
}
