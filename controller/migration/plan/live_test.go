package plan

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

func TestLiveMove(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.own("apps/v1", "ReplicaSet")
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toCopying()
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
	s.source(v1alpha1.SourceMoved)
	s.status.Source.FrozenMilliseconds = 140
	s.Source = nil
	s.expect(v1alpha1.PhaseSucceeded, action.TidyReplacement)
	require.Equal(t, "ReplicaSet", s.Replacement.OwnerReferences[0].Kind)
	require.EqualValues(t, 140, s.status.FrozenMilliseconds)
	require.Empty(t, s.status.Reason)
}

func TestALiveMoveSucceedsBeforeItsOldPodHasGone(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyLive)
	s.source(v1alpha1.SourceMoved)
	s.target(v1alpha1.TargetResumed)
	s.status.Source.CleanedUp, s.status.Target.CleanedUp = false, false
	s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)

	s.status.Target.CleanedUp = true
	s.expect(v1alpha1.PhaseSucceeded, action.TidyReplacement)
	completed := s.status.CompletionTime
	require.False(t, s.status.Over())
	require.Contains(t, s.status.Message, "still terminating")

	s.pass(time.Second)
	s.Source, s.Replacement = nil, nil // What becomes of the new pod is its own affair.
	s.expect(v1alpha1.PhaseSucceeded)
	require.False(t, s.status.Over(), "the source has not cleaned up")
	s.status.Source.CleanedUp, s.status.Source.EndedSessions = true, 1
	s.expect(v1alpha1.PhaseSucceeded)
	require.True(t, s.status.Over())
	require.Equal(t, completed, s.status.CompletionTime)
	require.Equal(t, "The pod keeps its memory and files. Execs, attaches and ephemeral containers that were ended: 1.", s.status.Message)
}

func TestAMoveWaitsForTheOldPodOfTheOneBefore(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyLive)
	s.Survey.Forerunner = "first"
	s.expect(v1alpha1.PhasePending)
	s.Survey.Forerunner = ""
	s.expect(v1alpha1.PhasePreflight, action.Propose)
}

func TestRefusalsTouchNothing(t *testing.T) {
	for reason, arrange := range map[v1alpha1.Reason]func(*scenario){
		v1alpha1.ReasonPodNotFound:       func(s *scenario) { s.Source = nil },
		v1alpha1.ReasonPodNotRunning:     func(s *scenario) { s.Source.Status.Phase = corev1.PodSucceeded },
		v1alpha1.ReasonAlreadyMigrating:  func(s *scenario) { s.Survey.Rival = "other" },
		v1alpha1.ReasonStaticPod:         func(s *scenario) { s.own("v1", "Node"); s.Source.Annotations[corev1.MirrorPodAnnotationKey] = "" },
		v1alpha1.ReasonDaemonSetPod:      func(s *scenario) { s.own("apps/v1", "DaemonSet"); s.Source.Spec.HostPID = true },
		v1alpha1.ReasonUnsupportedOwner:  func(s *scenario) { s.own("example.com/v1", "Job") },
		v1alpha1.ReasonInvalidAnnotation: func(s *scenario) { s.Source.Annotations[v1alpha1.AnnotationHandoff] = "http://x" },
		v1alpha1.ReasonTargetNotFound:    func(s *scenario) { s.Migration.Spec.TargetNode = "node9" },
		v1alpha1.ReasonTargetIsSource:    func(s *scenario) { s.Migration.Spec.TargetNode = "node1" },
		v1alpha1.ReasonTargetUnschedulable: func(s *scenario) {
			s.Migration.Spec.TargetNode, s.Cluster.Nodes["node2"].Spec.Unschedulable = "node2", true
		},
	} {
		for _, strategy := range []v1alpha1.Strategy{v1alpha1.StrategyAuto, v1alpha1.StrategyHandoff} {
			t.Run(string(reason)+"/"+string(strategy), func(t *testing.T) {
				s := newScenario(t, strategy)
				arrange(s)
				s.expectFailure(reason)
			})
		}
	}
}

func TestWhatIsNotLiveIsHandedOffAndADryRunSaysSo(t *testing.T) {
	for reason, arrange := range map[v1alpha1.Reason]func(*scenario){
		v1alpha1.ReasonHostNamespace:    func(s *scenario) { s.Source.Spec.HostIPC = true },
		v1alpha1.ReasonNodeNotCapable:   func(s *scenario) { delete(s.Cluster.Agents, "node1") },
		v1alpha1.ReasonIncompatibleNode: func(s *scenario) { s.Cluster.Agents["node2"].Status.CPUFeatures = nil },
	} {
		t.Run(string(reason), func(t *testing.T) {
			strict, auto, dry := newScenario(t, v1alpha1.StrategyLive), newScenario(t, v1alpha1.StrategyAuto), newScenario(t, v1alpha1.StrategyAuto)
			dry.Migration.Spec.DryRun = true
			arrange(strict)
			arrange(auto)
			arrange(dry)
			strict.expectFailure(reason)
			dry.expect(v1alpha1.PhaseSucceeded, action.Propose)
			auto.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
			auto.completeHandoff()
			require.Equal(t, reason, auto.status.Reason)
			require.Equal(t, reason, dry.status.Reason)
			require.Equal(t, auto.status.Message, dry.status.Message)
		})
	}
}

func TestPreflight(t *testing.T) {
	t.Run("all of the agent's problems are kept", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyAuto)
		s.source(v1alpha1.SourceRefused, v1alpha1.ReasonSysVIPC, v1alpha1.ReasonUnsupportedFile)
		s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
		require.Len(t, s.status.Problems, 2)
		require.EqualValues(t, 2, s.status.Attempt)
	})
	t.Run("a named target lacks room for what was measured", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		s.Migration.Spec.TargetNode = "node2"
		s.source(v1alpha1.SourceChecked)
		s.status.Source.MemoryBytes = 2 << 30
		s.expectFailure(v1alpha1.ReasonInsufficientSpace)
	})
	t.Run("a Job's pod on the stock runtime", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		s.own("batch/v1", "Job")
		s.source(v1alpha1.SourceChecked)
		s.status.Source.Engine = v1alpha1.EngineKubelet
		s.expectFailure(v1alpha1.ReasonNeedsDroverRuntime)
	})
	t.Run("the agent is down", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyAuto)
		s.pass(600 * time.Second)
		s.expectFailure(v1alpha1.ReasonDeadlineExceeded)
		require.Contains(t, s.status.Message, "agent on node1")
	})
	t.Run("a quota", func(t *testing.T) {
		s := newScenario(t, v1alpha1.StrategyAuto)
		s.rejection = v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "full")
		s.expectFailure(v1alpha1.ReasonQuotaExceeded, action.Propose)
	})
	t.Run("a request that keeps failing", func(t *testing.T) {
		s := newScenario(t, v1alpha1.StrategyAuto)
		s.apply(Decide(s.World))
		s.apply(Stalled(s.Migration, s.Now, errors.New("webhook is down")))
		require.Equal(t, v1alpha1.PhasePending, s.status.Phase)
		s.apply(Stalled(s.Migration, s.Now.Add(time.Hour), errors.New("webhook is down")))
		s.expectFailure(v1alpha1.ReasonDeadlineExceeded)
		require.Contains(t, s.status.Message, "webhook is down")
	})
}

func TestScheduling(t *testing.T) {
	t.Run("a full target fails at once", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyAuto)
		s.Migration.Spec.TargetNode = "node2"
		s.toScheduling()
		s.noRoom()
		s.expectFailure(v1alpha1.ReasonTargetFull, action.DeleteReplacement)
	})
	t.Run("a full cluster is waited out", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyAuto)
		s.toScheduling()
		s.noRoom()
		s.pass(599 * time.Second)
		s.expect(v1alpha1.PhaseScheduling)
		s.pass(time.Second)
		s.expectFailure(v1alpha1.ReasonTargetFull, action.DeleteReplacement)
	})
	t.Run("a node that joins is used once it has proved itself", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		s.toScheduling()
		s.bind("node3")
		s.expect(v1alpha1.PhaseScheduling)
		require.Empty(t, s.status.TargetNode)
		s.join("node3")
		s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	})
	t.Run("one that proves unfit is avoided", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		s.toScheduling()
		s.join("node3")
		s.Cluster.Agents["node3"].Status.CPUFeatures = nil
		s.bind("node3")
		s.expect(v1alpha1.PhasePending, action.DeleteReplacement)
		s.pass(retryDelay)
		s.expect(v1alpha1.PhasePreflight, action.Propose)
		s.toScheduling()
		require.True(t, replacement.Avoids(s.Replacement, "node3"))
	})
	t.Run("one that was avoided and became fit costs no attempt", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		delete(s.Cluster.Agents, "node2")
		s.toScheduling()
		s.noRoom()
		s.expect(v1alpha1.PhaseScheduling)
		s.join("node2")
		s.expect(v1alpha1.PhasePreflight, action.DeleteReplacement, action.Propose)
		require.Zero(t, s.status.Ledger.Faults)
	})
	t.Run("a missing image", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyAuto)
		s.toScheduling()
		s.bind("node2")
		s.Replacement.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImageNeverPull"}}}}
		s.expectFailure(v1alpha1.ReasonImageUnavailable, action.DeleteReplacement)
	})
}

func TestFaultsAreRetriedThreeTimes(t *testing.T) {
	for _, strategy := range []v1alpha1.Strategy{v1alpha1.StrategyLive, v1alpha1.StrategyAuto} {
		s := inPreflight(t, strategy)
		for attempt := 1; attempt <= steps.MaxAttempts; attempt++ {
			s.toCopying()
			s.source(v1alpha1.SourceUndone, v1alpha1.ReasonTransferFailed)
			s.status.Target.CleanedUp = false
			s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
			s.target(v1alpha1.TargetAborted, v1alpha1.ReasonRestoreFailed)
			switch {
			case attempt < steps.MaxAttempts:
				s.expect(v1alpha1.PhasePending)
				s.pass(4 * retryDelay)
				s.expect(v1alpha1.PhasePreflight, action.Propose)
			case strategy == v1alpha1.StrategyLive:
				s.expectFailure(v1alpha1.ReasonRestoreFailed)
			default:
				s.expect(v1alpha1.PhaseHandingOff, action.Propose, action.CreateReplacement)
				require.Equal(t, v1alpha1.ReasonRestoreFailed, s.status.Reason)
			}
		}
	}
}

func TestTheControllerNeverDecidesTheOutcome(t *testing.T) {
	t.Run("silent agents are waited for", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyAuto)
		s.pass(24 * time.Hour)
		s.expect(v1alpha1.PhaseUndoing)
		s.pass(24 * time.Hour)
		s.expect(v1alpha1.PhaseUndoing)
		s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
		s.target(v1alpha1.TargetAborted, v1alpha1.ReasonCancelled)
		s.expectFailure(v1alpha1.ReasonDeadlineExceeded, action.DeleteReplacement)
	})
	t.Run("an abort is kept until the source has heard it", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyAuto)
		s.source(v1alpha1.SourceCommitted)
		s.status.Source.CleanedUp = false
		s.cancel()
		s.target(v1alpha1.TargetAborted, v1alpha1.ReasonCancelled)
		s.expect(v1alpha1.PhaseUndoing, action.DeleteReplacement)
		s.pass(24 * time.Hour)
		s.expect(v1alpha1.PhaseUndoing)
		s.source(v1alpha1.SourceUndone, v1alpha1.ReasonCancelled)
		s.expectFailure(v1alpha1.ReasonCancelled)
	})
	t.Run("a cancellation comes too late", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyAuto)
		s.cancel()
		s.expect(v1alpha1.PhaseUndoing)
		s.source(v1alpha1.SourceMoved)
		s.target(v1alpha1.TargetResumed)
		s.expect(v1alpha1.PhaseSucceeded, action.OpenGate, action.SwapOwners, action.DeleteSource, action.TidyReplacement)
	})
	t.Run("a report on an earlier attempt does not count", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyAuto)
		s.status.Target = &v1alpha1.TargetReport{Attempt: 0, State: v1alpha1.TargetResumed}
		s.expect(v1alpha1.PhaseCopying)
	})
	t.Run("the target is lost after the commit", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyAuto)
		s.source(v1alpha1.SourceCommitted)
		s.Replacement = nil
		s.expect(v1alpha1.PhaseUndoing)
		require.Equal(t, v1alpha1.ReasonTargetLost, s.status.Reason)
		require.Contains(t, s.status.Message, "kubectl taint node node2")
		require.False(t, s.status.TargetOutOfService)

		s.Cluster.Nodes["node2"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
		s.expect(v1alpha1.PhaseUndoing)
		require.True(t, s.status.TargetOutOfService)
		s.source(v1alpha1.SourceUndone, v1alpha1.ReasonTargetLost)
		s.expectFailure(v1alpha1.ReasonTargetLost)
	})
}

func TestTheKubeletEngineDeletesTheSourceItself(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyAuto)
	s.own("apps/v1", "ReplicaSet")
	s.status.Engine = v1alpha1.EngineKubelet
	s.Source.DeletionTimestamp = new(metav1.NewTime(s.Now))
	s.expect(v1alpha1.PhaseCopying)
	s.Source = nil
	s.source(v1alpha1.SourceMoved)
	s.target(v1alpha1.TargetResumed)
	s.expect(v1alpha1.PhaseSucceeded, action.OpenGate, action.SwapOwners, action.TidyReplacement)
	require.Equal(t, "ReplicaSet", s.Replacement.OwnerReferences[0].Kind)
}

func TestFinishing(t *testing.T) {
	t.Run("an unready pod is not put into service", func(t *testing.T) {
		s := inPreflight(t, v1alpha1.StrategyLive)
		s.Source.Spec.Containers[0].ReadinessProbe = &corev1.Probe{PeriodSeconds: 5, TimeoutSeconds: 1, FailureThreshold: 3}
		s.set(s.Source, corev1.ContainersReady, corev1.ConditionFalse, "")
		s.toCopying()
		s.run(s.Source) // The agent answers the frozen pod's probes.
		s.target(v1alpha1.TargetResumed)
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(15 * time.Second)
		s.expect(v1alpha1.PhaseFinishing)
		s.set(s.Replacement, corev1.ContainersReady, corev1.ConditionFalse, "")
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
	})
	t.Run("a dead source node does not hold it up", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.status.Source.CleanedUp = false
		s.target(v1alpha1.TargetResumed)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
		s.pass(2 * steps.Patience)
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(steps.Patience)
		s.expect(v1alpha1.PhaseSucceeded, action.TidyReplacement)
		require.Contains(t, s.status.Message, "still terminating")
	})
	t.Run("memory could not be loaded", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.source(v1alpha1.SourceMoved)
		s.target(v1alpha1.TargetResumed, v1alpha1.ReasonTargetLost)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
		s.Source = nil
		s.expectFailure(v1alpha1.ReasonTargetLost, action.TidyReplacement)
	})
	t.Run("a container restarts while the target is silent", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.status.Target.CleanedUp = false
		s.source(v1alpha1.SourceMoved)
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
		s.Source, s.Replacement.Status.ContainerStatuses[0].RestartCount = nil, 1
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(steps.Patience)
		s.expectFailure(v1alpha1.ReasonTargetLost, action.TidyReplacement)
	})
	t.Run("a large pod has the time to load its memory", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.source(v1alpha1.SourceMoved)
		s.target(v1alpha1.TargetResumed)
		s.status.Source.MemoryBytes, s.status.Target.CleanedUp = 64<<30, false
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
		s.Source = nil
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(10 * steps.Patience)
		s.expect(v1alpha1.PhaseFinishing)
		s.target(v1alpha1.TargetResumed, v1alpha1.ReasonTargetLost)
		s.expectFailure(v1alpha1.ReasonTargetLost, action.TidyReplacement)
	})
	unconfirmed := func(t *testing.T) *scenario {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.source(v1alpha1.SourceMoved)
		s.target(v1alpha1.TargetResumed)
		s.status.Target.CleanedUp = false
		s.expect(v1alpha1.PhaseFinishing, action.OpenGate, action.SwapOwners, action.DeleteSource)
		s.Source = nil
		s.expect(v1alpha1.PhaseFinishing)
		s.pass(2 * steps.Patience)
		s.expect(v1alpha1.PhaseFinishing)
		return s
	}
	t.Run("a target that confirms late", func(t *testing.T) {
		s := unconfirmed(t)
		s.target(v1alpha1.TargetResumed)
		s.expect(v1alpha1.PhaseSucceeded, action.TidyReplacement)
	})
	t.Run("a target that never confirms", func(t *testing.T) {
		s := unconfirmed(t)
		s.pass(time.Duration(s.Migration.Spec.TimeoutSeconds) * time.Second)
		s.expectFailure(v1alpha1.ReasonUnconfirmed, action.TidyReplacement)
	})
	t.Run("a target that is lost before it confirms", func(t *testing.T) {
		s := unconfirmed(t)
		delete(s.Cluster.Nodes, s.status.TargetNode)
		s.expectFailure(v1alpha1.ReasonTargetLost, action.TidyReplacement)
	})
	t.Run("a pod that has run to its end is not lost", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.source(v1alpha1.SourceMoved)
		s.target(v1alpha1.TargetResumed, v1alpha1.ReasonTargetLost)
		s.Source, s.Replacement.Status.Phase = nil, corev1.PodSucceeded
		s.expect(v1alpha1.PhaseSucceeded, action.SwapOwners, action.TidyReplacement)
	})
	t.Run("the only copy is deleted", func(t *testing.T) {
		s := inCopying(t, v1alpha1.StrategyLive)
		s.target(v1alpha1.TargetResumed)
		s.Replacement = nil
		s.expect(v1alpha1.PhaseFinishing, action.DeleteSource)
		s.Source = nil
		s.expectFailure(v1alpha1.ReasonTargetLost)
	})
}

func TestAnEvictionWaitsForTheMoveThatHasTheQuotasLastPod(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.Migration.Spec.Evacuate, s.rejection = true, v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "Full")
	s.Neighbours = []v1alpha1.PodMigration{{ObjectMeta: metav1.ObjectMeta{UID: "other"}, Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseCopying, TargetPodUID: "second"}}}
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.source(v1alpha1.SourceChecked)
	for range 100 {
		s.Neighbours[0].Status.Ledger.Since = metav1.NewMicroTime(s.Now)
		s.apply(Decide(s.World))
		require.Equal(t, v1alpha1.PhaseScheduling, s.status.Phase)
		s.pass(time.Minute)
	}

	s.Neighbours[0].Status.Phase, s.Neighbours[0].Status.TargetPodUID, s.Neighbours[0].Status.Ledger.Since = v1alpha1.PhaseReplacing, "", metav1.NewMicroTime(s.Now)
	s.expect(v1alpha1.PhaseScheduling) // That one's pod is frozen, and comes first.
	s.Neighbours, s.rejection = nil, nil
	s.expect(v1alpha1.PhaseScheduling, action.CreateReplacement)
}

func TestAnEvictionThatHasWaitedForAQuotaInVainSuspendsItsPod(t *testing.T) {
	s := withStore(t, v1alpha1.StoreSuspendIfNoRoom)
	s.rejection = v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "Full")
	s.Neighbours = []v1alpha1.PodMigration{{ObjectMeta: metav1.ObjectMeta{UID: "other"}, Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseParking, TargetPodUID: "second"}}}
	s.source(v1alpha1.SourceChecked)
	s.apply(Decide(s.World))
	s.apply(Decide(s.World))
	require.NotNil(t, s.status.Ledger.QuotaHeldAt)
	s.pass(11 * time.Minute)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	require.Equal(t, v1alpha1.StoreSuspend, s.status.Ledger.Storing.Mode)
}

func TestARequestThatKeepsFailingCanBeCancelled(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toScheduling()
	s.cancel()
	require.Equal(t, v1alpha1.PhaseUndoing, Stalled(s.Migration, s.Now, errors.New("no")).Status.Phase)
}

func TestTheNextAttemptKnowsThatTheOldPodMayBeHeldForItsToken(t *testing.T) {
	s := newScenario(t, v1alpha1.StrategyAuto)
	s.status.Ledger.APIClient = true
	w := newWorkflows(s.World)
	w.Attempts.Next()
	require.True(t, w.Ledger.APIClient)
}

func TestAResizeDuringTheCopyBeginsAnotherAttempt(t *testing.T) {
	s := inCopying(t, v1alpha1.StrategyLive)
	s.Source.Labels = map[string]string{"role": "primary"}
	s.expect(v1alpha1.PhaseCopying)

	s.Source.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("1Gi")}

	s.expect(v1alpha1.PhaseUndoing)
	require.Nil(t, s.status.Ledger.Cause)
}
