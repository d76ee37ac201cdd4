package plan

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
)

func TestCopyingWaitsForTheReplacementsAddress(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyLive)
	s.Source.Status.PodIPs = []corev1.PodIP{{IP: "10.0.1.1"}}
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	require.Equal(t, []string{"10.0.1.1"}, s.status.SourceIPs)
	s.toScheduling()
	s.bind("node2")
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	s.Replacement.Status.PodIPs = []corev1.PodIP{{IP: "10.0.2.1"}}
	s.expect(v1alpha1.PhaseCopying)
	require.Equal(t, []string{"10.0.2.1"}, s.status.TargetIPs)
}

func TestTheOldPodStaysUntilASlowReadinessGateHasPassed(t *testing.T) {
	const balancer = "example.com/load-balancer"
	s := inCopying(t, v1alpha1.StrategyLive)
	s.Replacement.Spec.ReadinessGates = append(s.Replacement.Spec.ReadinessGates, corev1.PodReadinessGate{ConditionType: balancer})
	s.set(s.Replacement, v1alpha1.ReadinessGate, corev1.ConditionTrue, "")
	s.set(s.Replacement, corev1.PodReady, corev1.ConditionFalse, "")
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseFinishing)
	s.pass(4 * steps.Patience)
	s.expect(v1alpha1.PhaseFinishing)
	s.set(s.Replacement, balancer, corev1.ConditionTrue, "")
	s.expect(v1alpha1.PhaseFinishing) // The kubelet has not seen it yet.
	s.set(s.Replacement, corev1.PodReady, corev1.ConditionTrue, "")
	s.expect(v1alpha1.PhaseFinishing, action.SwapOwners, action.DeleteSource)
}
