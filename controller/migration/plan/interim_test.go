package plan

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

// keepingItsName returns a StatefulSet's pod, or a bare one, before its first decision.
func keepingItsName(t *testing.T, ofSet bool) *scenario {
	s := newScenario(t, v1alpha1.StrategyAuto)
	if s.Migration.Spec.KeepName, s.SecondRoom = nil, true; ofSet {
		s.own("apps/v1", "StatefulSet")
	}
	return s
}

// renaming returns one whose second move has just been created.
func renaming(t *testing.T, ofSet bool) *scenario {
	s := keepingItsName(t, ofSet)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toCopying()
	require.Equal(t, "app", s.status.Reservation.PodName)
	s.source(v1alpha1.SourceMoved)
	s.status.Source.FrozenMilliseconds = 100
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.Lodge, action.DeleteSource)
	s.Source = nil
	s.expect(v1alpha1.PhaseFinishing, action.CreateRename)
	require.True(t, Ordered(s.Renaming.Migration, s.Migration))
	return s
}

func (s *scenario) failRename(reason v1alpha1.Reason) {
	s.Renaming.Migration.Status = v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseFailed, Problems: []v1alpha1.Problem{{Reason: reason, Message: "Said the second"}}}
	s.apply(Decide(s.World))
}

func (s *scenario) exhaustRenames() {
	for range v1alpha1.MaxRenames - 1 {
		s.failRename(v1alpha1.ReasonMoveDeclined)
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(maxBackOff)
		s.expect(v1alpha1.PhaseFinishing, action.DeleteRename, action.CreateRename)
	}
	s.failRename(v1alpha1.ReasonMoveDeclined)
}

// handBack has the second move leave the pod with the name to the first.
func (s *scenario) handBack() {
	pod := s.Replacement.DeepCopy()
	pod.Name, pod.UID, pod.Annotations = "app", "named", nil
	s.Renaming.Pod = pod
	s.apply(Decide(s.World))
	s.Replacement = pod
}

func TestTheNameStaysReservedUntilItsPodHasItsOwners(t *testing.T) {
	s := renaming(t, true)
	s.pass(10 * steps.Patience)
	s.cancel()
	s.expect(v1alpha1.PhaseFinishing)
	require.Equal(t, &v1alpha1.Reservation{PodName: "app"}, s.status.Reservation)

	s.Renaming.Migration.Status = v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseSucceeded, FrozenMilliseconds: 150, Ledger: v1alpha1.Ledger{Step: v1alpha1.StepRetiring}}
	s.handBack()
	s.expect(v1alpha1.PhaseSucceeded, action.SwapOwners)
	require.Equal(t, "owner", s.Replacement.OwnerReferences[0].Name)
	require.Equal(t, "app", s.status.TargetPod)
	require.EqualValues(t, 150, s.status.FrozenMilliseconds)
	require.Contains(t, s.status.Message, "for 100 and 150 ms")
	require.False(t, s.status.Over(), "the interim pod is still retiring")

	s.Renaming.Migration.Status.Ledger.Step = ""
	s.expect(v1alpha1.PhaseSucceeded)
	require.True(t, s.status.Over())
}

func TestThePodIsAdoptedThoughItsSecondMoveWasDeletedUnread(t *testing.T) {
	s := renaming(t, true)
	s.Renaming.Migration = nil
	s.handBack()
	s.expect(v1alpha1.PhaseSucceeded, action.SwapOwners)
}

func TestALossInTheSecondMoveFailsTheFirst(t *testing.T) {
	s := renaming(t, true)
	s.Renaming.Migration.Status = v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseFailed, Problems: []v1alpha1.Problem{{Reason: v1alpha1.ReasonCheckpointLost, Message: "Afresh"}}}
	s.handBack()
	s.expectFailure(v1alpha1.ReasonCheckpointLost, action.SwapOwners)
}

func TestARestartInTheInterimPodIsNoSuccess(t *testing.T) {
	for name, restart := range map[string]func(*scenario){
		"that fails the second move": func(s *scenario) {
			s.Replacement.Status.ContainerStatuses[0].RestartCount++
			s.failRename(v1alpha1.ReasonPodStopped)
			s.pass(maxBackOff)
			s.expect(v1alpha1.PhaseFinishing, action.DeleteRename, action.CreateRename)
			s.Replacement.Status.ContainerStatuses[0].RestartCount = 0
		},
		"just before that begins": func(s *scenario) { s.Renaming.Migration.Status.Ledger.Restarts++ },
	} {
		t.Run(name, func(t *testing.T) {
			s := renaming(t, true)
			restart(s)
			s.Renaming.Migration.Status.Phase = v1alpha1.PhaseSucceeded
			s.handBack()
			s.expectFailure(v1alpha1.ReasonTargetLost, action.SwapOwners)
		})
	}
}

func TestTheSecondMovesProgressIsTheFirsts(t *testing.T) {
	s := renaming(t, true)
	s.pass(10 * steps.Patience)
	s.Renaming.Migration.Status.Ledger.Since = metav1.NewMicroTime(s.Now)
	s.expect(v1alpha1.PhaseFinishing)
	require.Equal(t, s.Now, s.status.LastProgress())
}

func TestABarePodGivesUpItsNameRatherThanItsState(t *testing.T) {
	s := renaming(t, false)
	s.exhaustRenames()
	s.expectFailure(v1alpha1.ReasonNameNotKept, action.SwapOwners, action.TidyReplacement)
	require.Empty(t, s.Replacement.OwnerReferences)
}

func TestAStatefulSetsPodIsTriedUntilItsInterimPodIsDeleted(t *testing.T) {
	s := renaming(t, true)
	s.cancel() // As when its NodeDrain is deleted.
	s.exhaustRenames()
	s.pass(maxBackOff)
	s.expect(v1alpha1.PhaseFinishing, action.DeleteRename, action.CreateRename)
	s.failRename(v1alpha1.ReasonMoveDeclined)
	s.expect(v1alpha1.PhaseFinishing)
	require.Contains(t, s.status.Message, "delete the interim pod")

	s.Replacement = nil
	s.expectFailure(v1alpha1.ReasonTargetLost)
	require.Nil(t, s.status.Reservation)
}

func TestWhatRulesAnInterimPodOutMakesTheMoveSequential(t *testing.T) {
	for why, change := range map[string]func(*scenario){
		"host port": func(s *scenario) {
			s.Source.Spec.InitContainers = []corev1.Container{{RestartPolicy: new(corev1.ContainerRestartPolicyAlways), Ports: []corev1.ContainerPort{{HostPort: 80}}}}
		},
		"anti-affinity":   func(s *scenario) { s.Placement.Crowded = "zone" },
		"another release": func(s *scenario) { s.Cluster.Agents["node1"].Status.Protocol.Version-- },
		"asks the CNI":    func(s *scenario) { s.Source.Annotations[v1alpha1.CalicoPin] = "[]" },
		"calls the API":   func(s *scenario) { s.status.Ledger.APIClient = true },
	} {
		s := keepingItsName(t, true)
		s.apply(Decide(s.World))
		change(s)
		require.Contains(t, newWorkflows(s.World).Checks.Sequence().Why, why)
	}
}

func TestATargetWithRoomForOneGetsASequentialMove(t *testing.T) {
	s := keepingItsName(t, true)
	s.SecondRoom = false
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toScheduling()
	s.bind("node2")
	s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
	require.True(t, s.status.Sequential)
	require.Zero(t, s.status.Ledger.Faults)
}

func TestASecondMoveThatNobodyAskedForIsRefused(t *testing.T) {
	first := renaming(t, true)
	forged := Rename(first.Migration)
	forged.Spec.TargetNode = "node1"
	require.False(t, Ordered(forged, first.Migration))

	s := newScenario(t, v1alpha1.StrategyLive)
	s.Migration.OwnerReferences = []metav1.OwnerReference{replacement.Owner(first.Migration)}
	s.expectFailure(v1alpha1.ReasonAlreadyMigrating)
}
