package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
)

func TestAnEvacuationLastsAsLongAsItMakesProgress(t *testing.T) {
	s := inPreflight(t, v1alpha1.StrategyLive)
	s.Migration.Spec.Evacuate = true
	s.Migration.Annotations = map[string]string{v1alpha1.AnnotationLimitedBy: "the setting"}
	s.toCopying()
	s.source(v1alpha1.SourceCopying)
	for range 10 {
		s.pass(9 * time.Minute)
		s.status.Source.SentBytes++
		s.expect(v1alpha1.PhaseCopying)
	}
	s.pass(10 * time.Minute)
	s.expect(v1alpha1.PhaseUndoing)
	require.Contains(t, s.status.Message, "without progress (the setting)")
}

func TestAutoRestartsOnlyWhatIsSafeTo(t *testing.T) {
	for name, c := range map[string]struct {
		prepare  func(*scenario)
		restarts bool
	}{
		"bare":       {func(*scenario) {}, false},
		"Job":        {func(s *scenario) { s.own("batch/v1", "Job") }, false},
		"ReplicaSet": {func(s *scenario) { s.own("apps/v1", "ReplicaSet") }, true},
		"hook":       {func(s *scenario) { s.Source.Annotations[v1alpha1.AnnotationHandoff] = "80/hook" }, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, v1alpha1.StrategyAuto)
			s.Migration.Spec.AllowRestart, s.Source.Spec.HostPID = false, true
			if c.prepare(s); c.restarts {
				s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
				return
			}
			s.expectFailure(v1alpha1.ReasonHostNamespace)
			require.Contains(t, s.status.Message, "strategy: Handoff")
		})
	}
}

func TestAContainerThatStartsIsWaitedForUntilTheDeadline(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.Source.Status.ContainerStatuses[0].Started = new(false)
	s.expect(v1alpha1.PhasePending)
	s.pass(10 * time.Minute)
	s.expectFailure(v1alpha1.ReasonPodNotRunning)
}

func TestAPreflightLastsAsLongAsItGetsOn(t *testing.T) {
	s := inPreflight(t, v1alpha1.StrategyLive)
	s.source("")
	for range 10 {
		s.pass(9 * time.Minute)
		s.status.Source.Beats++
		s.expect(v1alpha1.PhasePreflight)
	}
	s.pass(10 * time.Minute)
	s.expectFailure(v1alpha1.ReasonDeadlineExceeded)
}
