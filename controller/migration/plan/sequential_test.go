package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
)

// stored returns a StatefulSet's pod with a disk, whose checkpoint both nodes have.
func stored(t *testing.T) *scenario {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.own("apps/v1", "StatefulSet")
	s.Source.Annotations[v1alpha1.AnnotationInterimPod] = "false"
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toCopying()
	s.status.Ledger.SingleNodeVolume = true
	require.NotEqual(t, s.Source.Name, s.Replacement.Name, "it is a placeholder")
	s.source(v1alpha1.SourceStored)
	s.status.Source.CleanedUp = false
	s.target(v1alpha1.TargetStored)
	return s
}

// vacated goes on until the first real replacement exists.
func vacated(t *testing.T) *scenario {
	s := stored(t)
	s.expect(v1alpha1.PhaseReplacing, action.Vacate)
	require.Equal(t, &v1alpha1.Reservation{PodName: "app"}, s.status.Reservation)
	s.Source, s.Previous = nil, nil
	s.expect(v1alpha1.PhaseReplacing, action.CreateReplacement)
	return s
}

func (s *scenario) toRestoring(node string) {
	s.Helper()
	require.Equal(s, node, s.status.TargetNode)
	s.bind(node)
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	s.expect(v1alpha1.PhaseRestoring)
}

func TestNothingIsDeletedUntilThePlaceIsReserved(t *testing.T) {
	s := stored(t)
	s.Unreserved = true
	s.expect(v1alpha1.PhaseCopying)
	s.pass(steps.ReservationPatience)
	s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
	s.expectFailure(v1alpha1.ReasonNotReserved)
	require.Nil(t, s.Source.DeletionTimestamp)
	require.Nil(t, s.status.Reservation)
}

func TestABudgetThatClosedDuringTheCopyThawsThePod(t *testing.T) {
	s := stored(t)
	s.Budgets = []policyv1.PodDisruptionBudget{{}}
	s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.source(v1alpha1.SourceChecked)
	s.expect(v1alpha1.PhaseQueued)
	require.Equal(t, v1alpha1.ReasonDisruptionBudget, s.status.Reason)
}

func TestAnOldPodOnASilentNodeIsRemovedWithoutIt(t *testing.T) {
	s := stored(t)
	s.expect(v1alpha1.PhaseReplacing, action.Vacate)
	s.cancel() // It is too late for that.
	s.pass(steps.Patience)
	s.expect(v1alpha1.PhaseReplacing, action.ForceVacate, action.CreateReplacement)
}

func TestThePauseWaitsForTheOldPodsEndOnlyIfThatFreesAVolumeOrAnAddress(t *testing.T) {
	s := stored(t)
	s.status.Ledger.SingleNodeVolume = false
	s.expect(v1alpha1.PhaseReplacing, action.ForceVacate, action.CreateReplacement)

	s = stored(t)
	s.status.Ledger.SingleNodeVolume, s.status.Ledger.Addresses.Pinned = false, true
	s.expect(v1alpha1.PhaseReplacing, action.Vacate)
}

func TestNoSecondRestoreBeginsWhileTheFirstMayHaveResumed(t *testing.T) {
	s := vacated(t)
	s.toRestoring("node2")
	s.pass(2 * laterTryPatience)
	s.expect(v1alpha1.PhaseUndoing)
	require.Contains(t, s.status.Message, corev1.TaintNodeOutOfService)

	s.Cluster.Nodes["node2"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
	s.expect(v1alpha1.PhaseReplacing, action.DeleteReplacement, action.CreateReplacement)
	require.Equal(t, "node1", s.Replacement.Spec.NodeName)
	s.toRestoring("node1")
	s.target(v1alpha1.TargetResumed)
	s.expectFailure(v1alpha1.ReasonTargetLost, action.OpenGate, action.SwapOwners, action.TidyReplacement)
}

func TestAFullTargetSendsThePodBackAndASecondTryCanStillSucceed(t *testing.T) {
	s := vacated(t)
	s.noRoom()
	s.expect(v1alpha1.PhaseReplacing)
	s.pass(schedulerLag)
	s.expect(v1alpha1.PhaseReplacing, action.DeleteReplacement, action.CreateReplacement)
	s.toRestoring("node1")
	s.target(v1alpha1.TargetAborted, v1alpha1.ReasonAgentRestarted)
	s.expect(v1alpha1.PhaseReplacing, action.DeleteReplacement, action.CreateReplacement)
	s.toRestoring("node2")
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseSucceeded, action.OpenGate, action.SwapOwners, action.TidyReplacement)
}

func TestATargetIsTriedAgainAfterAPassingFaultAndTheSourceOnlyThen(t *testing.T) {
	s := vacated(t)
	for _, node := range []string{"node2", "node2", "node2", "node1", "node1", "node1"} {
		s.toRestoring(node)
		s.target(v1alpha1.TargetAborted, v1alpha1.ReasonAgentRestarted)
		if s.status.Ledger.Sequence.Tries < 2*maxRestores {
			s.expect(v1alpha1.PhaseReplacing, action.DeleteReplacement, action.CreateReplacement)
		}
	}
	s.apply(Decide(s.World))
	s.apply(Decide(s.World))
	s.Replacement = nil
	s.apply(Decide(s.World))
	require.Equal(t, v1alpha1.StrategyHandoff, s.status.Strategy)
}

func TestTheVolumesAreJudgedAgainBeforeTheOldPodIsDeleted(t *testing.T) {
	for reason, change := range map[v1alpha1.Reason]func(*scenario, *v1alpha1.Problem){
		v1alpha1.ReasonUnsupportedVolume: func(s *scenario, p *v1alpha1.Problem) { s.Survey.Sharer = p },
		v1alpha1.ReasonTargetFull: func(s *scenario, p *v1alpha1.Problem) {
			s.Migration.Spec.TargetNode, s.Placement.Unattachable = "node2", map[string]*v1alpha1.Problem{"node2": p}
		},
	} {
		s := stored(t)
		require.True(t, LooksAtVolumes(s.status))
		change(s, v1alpha1.Problemf(reason, "It has changed"))
		s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
		s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
		s.expectFailure(reason)
		require.Nil(t, s.Source.DeletionTimestamp)
	}
}

func TestAStoredPodOutlivesItsNode(t *testing.T) {
	s := stored(t)
	s.Source = nil
	delete(s.Cluster.Nodes, "node1")
	s.Previous = s.Replacement
	s.expect(v1alpha1.PhaseReplacing, action.Vacate)
	require.Equal(t, "node2", s.status.TargetNode)
}

func TestARefusedReplacementIsAwaitedUntilItsMigrationIsDeleted(t *testing.T) {
	s := stored(t)
	s.expect(v1alpha1.PhaseReplacing, action.Vacate)
	s.Source, s.Previous, s.rejection = nil, nil, v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "No room")
	s.pass(2 * laterTryPatience)
	s.apply(Decide(s.World))
	require.Equal(t, v1alpha1.PhaseReplacing, s.status.Phase)
	require.Contains(t, s.status.Message, "No room")

	s.Migration.Annotations = map[string]string{v1alpha1.AnnotationCancel: "true"}
	s.apply(Decide(s.World))
	require.Equal(t, v1alpha1.PhaseReplacing, s.status.Phase, "a cancellation comes too late, and gives nothing up")
	s.cancel()
	s.expectFailure(v1alpha1.ReasonCheckpointLost, action.CreateReplacement)
}

func TestADeadlineCountsTheQueue(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.Migration.Spec.Deadline = new(metav1.NewTime(s.Now.Add(steps.Patience)))
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.source(v1alpha1.SourceChecked)
	s.Wait = v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "Others are ahead")
	s.expect(v1alpha1.PhaseQueued)
	s.pass(steps.Patience)
	s.expectFailure(v1alpha1.ReasonDeadlineExceeded)
	require.Contains(t, s.status.Message, "Others are ahead")
}

func TestATryOutlastsTheDetachmentFromANodeThatWasDeleted(t *testing.T) {
	s := vacated(t)
	s.bind("node2")
	delete(s.Cluster.Nodes, "node1")
	s.pass(7 * time.Minute)
	s.expect(v1alpha1.PhaseReplacing)
}

func TestAPodThatChangedDuringTheCopyIsRecordedAgain(t *testing.T) {
	s := stored(t)
	s.Source.Annotations["role"] = "primary"
	s.expect(v1alpha1.PhaseReplacing, action.RecordTemplate, action.Vacate)
}
