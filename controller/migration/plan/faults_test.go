package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
)

func TestACommitThatDoesNotArriveIsReportedAndThenUndone(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyAuto)
	s.pass(time.Minute)
	s.source(v1alpha1.SourceCommitted)
	s.expect(v1alpha1.PhaseCopying)
	assert.Contains(t, s.status.Message, "kubectl taint node node2")
	s.source(v1alpha1.SourceCommitted, v1alpha1.ReasonTransferFailed)
	s.expect(v1alpha1.PhaseUndoing)
	assert.Contains(t, s.status.Message, "kubectl taint node node2")
}

func TestARetryDoesNotMoveAProgramThatHasRestarted(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyAuto)
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonDumpFailed)
	s.target(v1alpha1.TargetAborted, v1alpha1.ReasonDumpFailed)
	s.expect(v1alpha1.PhasePending, action.DeleteReplacement)
	s.Source.Status.ContainerStatuses[0].RestartCount++
	s.expectFailure(v1alpha1.ReasonPodStopped)
}

func TestAContainerThatEndsRightAfterItsResumeIsReported(t *testing.T) {
	exit := func(code int32) corev1.ContainerState {
		return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: code}}
	}
	for name, c := range map[string]struct {
		policy corev1.RestartPolicy
		status corev1.ContainerStatus
		reason v1alpha1.Reason
	}{
		"restarted":        {corev1.RestartPolicyAlways, corev1.ContainerStatus{RestartCount: 1}, v1alpha1.ReasonTargetLost},
		"about to restart": {corev1.RestartPolicyAlways, corev1.ContainerStatus{State: exit(0)}, v1alpha1.ReasonTargetLost},
		"crashed":          {corev1.RestartPolicyNever, corev1.ContainerStatus{State: exit(139)}, v1alpha1.ReasonTargetLost},
		"finished":         {corev1.RestartPolicyNever, corev1.ContainerStatus{State: exit(0)}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := inCopying(t, v1alpha1.StrategyAuto)
			s.target(v1alpha1.TargetResumed)
			s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
			s.source(v1alpha1.SourceMoved)
			s.Replacement.Spec.RestartPolicy, s.Replacement.Status.ContainerStatuses[0] = c.policy, c.status
			if c.reason != "" {
				s.expect(v1alpha1.PhaseFinishing)
			}
			s.Source = nil
			if c.reason == "" {
				s.expect(v1alpha1.PhaseSucceeded, action.TidyReplacement)
			} else {
				s.expectFailure(c.reason, action.TidyReplacement)
			}
		})
	}
}

func TestTheSourcesWordThatItsProgramIsLostEndsTheMigration(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyAuto)
	s.source(v1alpha1.SourceCopying)
	s.status.Source.CleanedUp = false
	s.target(v1alpha1.TargetAborted, v1alpha1.ReasonAgentRestarted)
	s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonPodStopped)
	s.expectFailure(v1alpha1.ReasonPodStopped)
}
