package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
)

// completeHandoff goes on from a replacement that starts first and was just created.
func (s *scenario) completeHandoff() {
	s.Helper()
	s.bind("node2")
	s.expect(v1alpha1.PhaseHandingOff)
	s.run(s.Replacement)
	s.expect(v1alpha1.PhaseFinishing, action.SwapOwners, action.FindServices)
	s.retireFromServices()
}

func (s *scenario) retireFromServices() {
	s.Helper()
	s.pass(3 * endpointLag) // A controller that is late takes nothing off the second wait.
	s.expect(v1alpha1.PhaseFinishing, action.LeaveServices)
	s.pass(endpointLag)
	s.expect(v1alpha1.PhaseFinishing, action.DeleteSource)
	s.Source = nil
	s.expect(v1alpha1.PhaseSucceeded)
}

func (s *scenario) toHook() {
	s.Helper()
	s.bind("node2")
	s.expect(v1alpha1.PhaseHandingOff)
	require.Empty(s, s.status.HandoffPeerIP)
	s.run(s.Replacement)
	s.expect(v1alpha1.PhaseHandingOff)
	require.Equal(s, "10.0.0.2", s.status.HandoffPeerIP)
}

func inHook(t *testing.T) *scenario {
	s := newScenario(t, v1alpha1.StrategyHandoff)
	s.own("apps/v1", "ReplicaSet")
	s.Source.Annotations[v1alpha1.AnnotationHandoff] = "80/handoff"
	s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
	s.toHook()
	return s
}

func TestHook(t *testing.T) {
	t.Run("only 200 switches the Service", func(t *testing.T) {
		s := inHook(t)
		s.source(v1alpha1.SourceHandedOver)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.FindServices)
		s.retireFromServices()
	})
	t.Run("an evacuation's hook has its time after a slow start", func(t *testing.T) {
		s := newScenario(t, v1alpha1.StrategyHandoff)
		s.own("apps/v1", "ReplicaSet")
		s.Migration.Spec.Evacuate, s.Source.Annotations[v1alpha1.AnnotationHandoff] = true, "80/handoff"
		s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
		s.bind("node2")
		s.expect(v1alpha1.PhaseHandingOff)
		s.pass(20 * time.Minute)
		s.run(s.Replacement)
		s.expect(v1alpha1.PhaseHandingOff)
		require.WithinDuration(t, s.Now.Add(10*time.Minute), s.status.Deadline.Time, time.Second)
	})
	t.Run("a refusal", func(t *testing.T) {
		s := inHook(t)
		s.source(v1alpha1.SourceRefused, v1alpha1.ReasonHandoffRefused)
		s.expectFailure(v1alpha1.ReasonHandoffRefused, action.DeleteReplacement)
	})
	t.Run("no answer", func(t *testing.T) {
		s := inHook(t)
		s.pass(600 * time.Second)
		s.expect(v1alpha1.PhaseUndoing)
		s.pass(hookGrace)
		s.expectFailure(v1alpha1.ReasonHandoffRefused, action.DeleteReplacement)
	})
	t.Run("200 just after a cancellation", func(t *testing.T) {
		s := inHook(t)
		s.cancel()
		s.expect(v1alpha1.PhaseUndoing)
		s.source(v1alpha1.SourceHandedOver)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.FindServices)
	})
	t.Run("a replacement is replaced twice", func(t *testing.T) {
		s := inHook(t)
		first := s.Replacement.Name
		s.Replacement = nil
		s.source(v1alpha1.SourceRefused, v1alpha1.ReasonHandoffRefused)
		s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
		require.NotEqual(t, first, s.Replacement.Name)
		s.toHook()
		s.Replacement.Status.ContainerStatuses[0].RestartCount++
		s.source(v1alpha1.SourceHandedOver)
		s.expect(v1alpha1.PhaseHandingOff, action.DeleteReplacement, action.Propose, action.CreateReplacement)
		s.Replacement = nil
		s.expectFailure(v1alpha1.ReasonReplacementLost)
	})
	t.Run("the old pod is put back if the replacement goes at the last moment", func(t *testing.T) {
		s := inHook(t)
		s.source(v1alpha1.SourceHandedOver)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.FindServices)
		s.pass(endpointLag)
		s.expect(v1alpha1.PhaseFinishing, action.LeaveServices)
		s.Replacement = nil
		s.expect(v1alpha1.PhaseHandingOff, action.ReturnSource, action.Propose, action.CreateReplacement)
		require.Equal(t, "ReplicaSet", s.Source.OwnerReferences[0].Kind)
		require.Equal(t, "app", s.Replacement.Labels["app"])
	})
}

func TestAReplacementThatIsNeverReadyLeavesThePodServing(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.Source.Spec.HostIPC = true
	s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
	s.bind("node2")
	s.pass(600 * time.Second)
	s.expectFailure(v1alpha1.ReasonReplacementNotReady, action.DeleteReplacement)
	require.Contains(t, s.status.Message, "HostNamespace")
}

func TestStopFirst(t *testing.T) {
	for name, arrange := range map[string]func(*scenario){
		"Job":      func(s *scenario) { s.own("batch/v1", "Job") },
		"Recreate": func(s *scenario) { s.own("apps/v1", "ReplicaSet"); s.Survey.Recreate = true },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, v1alpha1.StrategyHandoff)
			arrange(s)
			s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
			s.bind("node2")
			s.expect(v1alpha1.PhaseHandingOff)
			s.Replacement.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{
				Waiting: &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: "missing value for DROVER_START"},
			}}}
			s.expect(v1alpha1.PhaseFinishing, action.SwapOwners, action.DeleteSource)
			s.pass(time.Hour)
			s.expect(v1alpha1.PhaseFinishing)
			s.Source = nil
			s.expect(v1alpha1.PhaseFinishing, action.StartReplacement)
			s.run(s.Replacement)
			s.expect(v1alpha1.PhaseSucceeded)
		})
	}
	t.Run("with a single-node volume, and kept though never ready", func(t *testing.T) {
		s := newScenario(t, v1alpha1.StrategyHandoff)
		s.Source.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}}}
		s.Survey.Volumes = map[string]*corev1.PersistentVolume{"data": {}}
		s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
		s.bind("node2")
		s.expect(v1alpha1.PhaseFinishing, action.SwapOwners, action.DeleteSource)
		s.Source = nil
		s.expect(v1alpha1.PhaseFinishing, action.StartReplacement)
		s.pass(600 * time.Second)
		s.expectFailure(v1alpha1.ReasonReplacementNotReady)
	})
}
