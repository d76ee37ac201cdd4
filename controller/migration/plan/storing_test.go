package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/replacement"
)

func (s *scenario) applyToStore(decision Decision) {
	switch next := decision.Action; {
	case next == action.VerifySnapshot && s.storeFault != nil:
		s.apply(Hindered(s.World, s.storeFault))
	case next == action.VerifySnapshot:
		s.apply(Verified(s.World))
	case next == action.OpenSnapshot:
		s.Snapshot, s.Template = &v1alpha1.PodSnapshot{Spec: v1alpha1.PodSnapshotSpec{PodName: s.Source.Name}}, decision.Pod
		fallthrough
	case next == action.GrantSnapshot:
		s.apply(Granted(s.World, &v1alpha1.StoreAccess{}))
	case next == action.KeepSnapshot:
		s.Snapshot.Status.Ready = true
	case next == action.Lend:
		s.Replacement.OwnerReferences = s.status.Ledger.Owners
	case next == action.Reclaim:
		s.Replacement.OwnerReferences = []metav1.OwnerReference{replacement.Owner(s.Migration)}
	case next == action.Ungate:
		replacement.Ungate(s.Replacement)
	default:
		s.applyToStandby(next)
	}
}

func withStore(t *testing.T, mode v1alpha1.StoreMode) *scenario {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.own("batch/v1", "Job")
	s.Migration.Spec.Store, s.HasStore, s.Source.Spec.SchedulerName = mode, true, corev1.DefaultSchedulerName
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	return s
}

func (s *scenario) toUploading() {
	s.Helper()
	s.source(v1alpha1.SourceChecked)
	s.expect(v1alpha1.PhaseCopying, action.OpenSnapshot)
}

func (s *scenario) toSuspended() {
	s.Helper()
	s.toUploading()
	s.source(v1alpha1.SourceStored)
	if s.Migration.Spec.Store == v1alpha1.StoreSuspend {
		s.expect(v1alpha1.PhaseSuspended, action.VerifySnapshot, action.ForceVacate, action.KeepSnapshot, action.CreateReplacement, action.Lend)
		return
	}
	s.expect(v1alpha1.PhaseReplacing, action.VerifySnapshot, action.ForceVacate, action.KeepSnapshot, action.CreateReplacement)
	s.noRoom()
	s.expect(v1alpha1.PhaseSuspended, action.Lend)
}

// failResume has the scheduler place the pod, and its node fail to restore it.
func (s *scenario) failResume(reason v1alpha1.Reason) {
	s.Helper()
	s.bind("node2")
	s.expect(v1alpha1.PhaseReplacing, action.Reclaim, action.GrantSnapshot)
	s.target(v1alpha1.TargetAborted, reason)
	s.expect(v1alpha1.PhaseSuspended, action.DeleteReplacement, action.CreateReplacement, action.Lend)
	require.True(s, replacement.Gated(s.Replacement))
	require.Equal(s, reason, s.status.Reason)
}

func TestASnapshotIsReadyOnlyOnceTheControllerHasFoundIt(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSnapshot)
	s.toUploading()
	s.source(v1alpha1.SourceSnapshotted)
	s.expect(v1alpha1.PhaseSucceeded, action.VerifySnapshot, action.KeepSnapshot)
	require.Nil(t, s.Source.DeletionTimestamp)
}

func TestAPodIsNotDeletedForASnapshotThatTheControllerCannotFind(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspend)
	s.toUploading()
	s.source(v1alpha1.SourceStored)
	s.status.Source.CleanedUp = false
	s.storeFault = v1alpha1.Problemf(v1alpha1.ReasonStoreFailed, "Away")
	s.expect(v1alpha1.PhaseUndoing, action.VerifySnapshot)
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
	s.expectFailure(v1alpha1.ReasonStoreFailed)
	require.Nil(t, s.Source.DeletionTimestamp)
}

func TestASuspensionOutlastsEveryDeadlineAndItsOldNode(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspend)
	s.toSuspended()
	require.Equal(t, "owner", s.Replacement.OwnerReferences[0].Name)
	require.NotNil(t, s.status.Reservation.Until)
	delete(s.Cluster.Nodes, "node1")
	delete(s.Cluster.Agents, "node1")
	s.pass(100 * 24 * time.Hour)
	s.expect(v1alpha1.PhaseSuspended)

	replacement.Ungate(s.Replacement)
	s.bind("node2")
	s.expect(v1alpha1.PhaseReplacing, action.Reclaim, action.GrantSnapshot)
	s.toRestoring("node2")
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseSucceeded, action.OpenGate, action.SwapOwners, action.TidyReplacement)
}

func TestAnEvictionSuspendsOnlyWhenTheWaitForANodeMustEnd(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
	s.toScheduling()
	s.noRoom()
	s.pass(time.Minute)
	s.expect(v1alpha1.PhaseScheduling)
	s.pass(10 * time.Minute)
	s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
	s.toSuspended()
	require.False(t, replacement.Gated(s.Replacement), "an autoscaler must see it")
}

func withAnotherCPU(s *scenario) { s.Cluster.Agents["node2"].Status.CPUFeatures = nil }

func inAnotherZone(s *scenario) {
	s.Placement.Hopeless = v1alpha1.Problemf(v1alpha1.ReasonUnsupportedVolume, "Its disk is in another zone")
	s.Placement.Barred = map[string]*v1alpha1.Problem{"node2": s.Placement.Hopeless}
}

// unfitNodes are listed by a word of what is said about them.
var unfitNodes = map[string]func(*scenario){"CPU": withAnotherCPU, "zone": inAnotherZone}

func TestAnEvictionWaitsForAFitNodeAndThenSuspends(t *testing.T) {
	for name, bar := range unfitNodes {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t, v1alpha1.StrategyAuto)
			s.own("apps/v1", "ReplicaSet")
			s.Migration.Spec.Store, s.HasStore = v1alpha1.StoreSuspendIfNoRoom, true
			bar(s)
			s.expect(v1alpha1.PhasePreflight, action.Propose)
			s.toScheduling()
			require.True(t, replacement.Avoids(s.Replacement, "node2"))
			s.noRoom()
			s.expect(v1alpha1.PhaseScheduling)
			require.Contains(t, s.status.Message, name)
			s.pass(11 * time.Minute)
			s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
			s.toSuspended()
		})
	}
}

func TestADryRunForeseesTheSuspensionOfAPodThatFindsOnlyUnfitNodes(t *testing.T) {
	dryRun := func(t *testing.T, bar func(*scenario)) *scenario {
		s := newScenario(t, v1alpha1.StrategyAuto)
		s.own("apps/v1", "ReplicaSet")
		s.Migration.Spec.DryRun, s.HasStore = true, true
		s.Source.Labels[v1alpha1.LabelOnEviction] = string(v1alpha1.OnEvictionMigrate)
		bar(s)
		return s
	}
	for name, bar := range unfitNodes {
		t.Run(name, func(t *testing.T) {
			s := dryRun(t, bar)
			s.expect(v1alpha1.PhasePreflight, action.Propose)
			s.source(v1alpha1.SourceChecked)
			s.comeToRest()
			require.Equal(t, v1alpha1.OutcomeSuspended, s.status.OnEviction)
		})
		t.Run(name+", and it cannot be dumped", func(t *testing.T) {
			s := dryRun(t, bar)
			s.expect(v1alpha1.PhasePreflight, action.Propose)
			s.source(v1alpha1.SourceRefused, v1alpha1.ReasonUnsupportedFile)
			s.comeToRest()
			require.Contains(t, []v1alpha1.Outcome{v1alpha1.OutcomeHandedOff, v1alpha1.OutcomeEvicted}, s.status.OnEviction)
		})
	}
}

func TestAnEvictionSuspendsAPodWhoseReplacementGetsANodeInTheWrongZone(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
	s.toScheduling()
	inAnotherZone(s)
	s.bind("node2")
	s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
	s.toSuspended()
}

func TestAnEvictionHandsOffToAnUnfitNodeIfThePodCannotBeStored(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
	s.Migration.Spec.AllowRestart = true
	s.toScheduling()
	withAnotherCPU(s)
	s.noRoom()
	s.pass(11 * time.Minute)
	s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
	s.toUploading()
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonInsufficientSpace)
	s.comeToRest()
	require.Equal(t, v1alpha1.PhaseHandingOff, s.status.Phase)
	require.Equal(t, v1alpha1.ReasonInsufficientSpace, s.status.Reason)
}

func TestAnEvictionSuspendsAPodThatItsTargetHasNoSpaceForUnlessItHasAHook(t *testing.T) {
	for _, hook := range []bool{false, true} {
		s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
		if hook {
			s.Source.Annotations[v1alpha1.AnnotationHandoff] = "8080/handoff"
		}
		s.toCopying()
		s.target(v1alpha1.TargetAborted, v1alpha1.ReasonInsufficientSpace)
		s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
		if hook {
			s.expect(v1alpha1.PhaseHandingOff, action.DeleteReplacement, action.Propose, action.CreateReplacement)
		} else {
			s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
			s.toSuspended()
		}
	}
}

func TestAResumeThatFailsNeverStartsThePodAfresh(t *testing.T) {
	for reason, tries := range map[v1alpha1.Reason]int{v1alpha1.ReasonSnapshotInvalid: 1, v1alpha1.ReasonRestoreFailed: maxResumes} {
		t.Run(string(reason), func(t *testing.T) {
			s := resumed(t)
			for range tries - 1 {
				s.failResume(reason)
				s.expectAnotherResume()
			}
			s.failResume(reason)
			s.pass(time.Hour)
			s.expect(v1alpha1.PhaseSuspended)
			require.Equal(t, v1alpha1.StrategyLive, s.status.Strategy)
			require.Contains(t, s.status.Message, "kubectl drover resume")
		})
	}
}

func TestAnEvictionSuspendsAPodWhoseQuotaHasNoRoomForASecond(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.Migration.Spec.Store, s.HasStore, s.rejection = v1alpha1.StoreSuspendIfNoRoom, true, v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "Full")
	s.expect(v1alpha1.PhasePreflight, action.Propose, action.Propose)
	s.rejection = nil
	s.toSuspended()
}

func TestAnEvictionsSuspensionOutlastsAFailureOfTheStore(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
	s.toScheduling()
	s.noRoom()
	s.pass(11 * time.Minute)
	s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
	s.toUploading()
	s.source(v1alpha1.SourceUndone, v1alpha1.ReasonStoreFailed)
	s.expect(v1alpha1.PhasePending)
	s.pass(maxBackOff)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toSuspended()
}

func resumed(t *testing.T) *scenario {
	s := withStore(t, v1alpha1.StoreSuspend)
	s.toSuspended()
	replacement.Ungate(s.Replacement)
	return s
}

func (s *scenario) expectAnotherResume() {
	s.Helper()
	s.pass(maxBackOff)
	s.expect(v1alpha1.PhaseSuspended, action.Ungate)
}

func TestAPodIsTakenBackBeforeItGetsANodeAndLentAgainIfThatHasFilled(t *testing.T) {
	s := resumed(t)
	require.True(t, s.status.Ledger.Storing.HoldsBinding)
	s.Replacement.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonSchedulerError, Message: v1alpha1.ReservationPolicy}}
	s.expect(v1alpha1.PhaseReplacing, action.Reclaim)
	s.noRoom()
	s.expect(v1alpha1.PhaseSuspended, action.Lend)
}

func TestAnOutageOfTheStoreUsesUpNoTry(t *testing.T) {
	s := resumed(t)
	for _, reason := range []v1alpha1.Reason{v1alpha1.ReasonStoreFailed, v1alpha1.ReasonStoreFailed, v1alpha1.ReasonImageUnavailable} {
		s.failResume(reason)
		s.expectAnotherResume()
	}
	require.True(t, s.status.Ledger.ByDigest, "the image's tag may have been deleted")
}

func TestTheSchedulerIsAskedForAnotherNodeThanTheOneThatFailed(t *testing.T) {
	s := resumed(t)
	s.failResume(v1alpha1.ReasonInsufficientSpace)

	preferred := s.Replacement.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
	require.Len(t, preferred, 1)
	require.Equal(t, []string{"node2"}, preferred[0].Preference.MatchExpressions[0].Values)
	require.Empty(t, replacement.AsAsked(s.Replacement).Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution)
}

func TestAResumeHasTimeForThePodsFiles(t *testing.T) {
	s := resumed(t)
	s.Snapshot.Status.Bytes = 20 << 30
	s.bind("node2")
	s.expect(v1alpha1.PhaseReplacing, action.Reclaim, action.GrantSnapshot)
	s.pass(time.Hour)
	s.expect(v1alpha1.PhaseReplacing)
}

func TestAnIncompatibleNodeIsNotGivenTheSnapshot(t *testing.T) {
	s := resumed(t)
	s.Cluster.Agents["node2"].Status.CPUFeatures = nil
	s.bind("node2")
	s.expect(v1alpha1.PhaseSuspended, action.Reclaim, action.DeleteReplacement, action.CreateReplacement, action.Lend)
	require.Equal(t, v1alpha1.ReasonIncompatibleNode, s.status.Reason)
}
