package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestAStatefulSetsPodKeepsItsNameVolumeMemoryAndConnections(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		volume, disk := s.Claim("data", map[v1alpha1.Engine]corev1.PersistentVolumeAccessMode{
			v1alpha1.EngineCRIU: corev1.ReadWriteOnce, v1alpha1.EngineRunc: corev1.ReadWriteOnce, v1alpha1.EngineKubelet: corev1.ReadWriteOncePod,
		}[engine])
		template := onRuntime(WithLog(SubjectPod("db"), volume))
		w := s.Witness(template)
		pod := s.StartSet(template)
		before, conn := s.State(pod), s.DialSubject(pod)
		s.Shell(pod, "main", "echo kept >/note")

		for _, to := range []string{Node2.Name, Node3.Name} {
			old := pod
			var m *Migration
			m, pod = s.Succeeded(s.Begin(Live(pod, to)), v1alpha1.StrategyLive)

			w.CheckOwnGuarantees(m)
			t.Logf("frozen for %d ms: %s", m.Status.FrozenMilliseconds, m.Status.Message)
			assert.True(t, m.Status.Sequential)
			requireNoVolumeReportInThePause(t, m)
			assert.Equal(t, []string{"db-0", "db-0", "db"}, []string{pod.Name, pod.Spec.Hostname, pod.Spec.Subdomain})
			assert.Equal(t, old.Labels, pod.Labels)
			assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
			gap := s.RequireSame(AddressOf(pod, SubjectPort), before).LongestGap
			assert.Positive(t, m.Status.FrozenMilliseconds)
			assert.LessOrEqual(t, m.Status.FrozenMilliseconds, gap.Milliseconds()+1000)
			assert.Equal(t, before.Instance, s.AskOver(conn))
			assert.Positive(t, m.Status.Connections.Kept)
			assert.Equal(t, "kept", s.Shell(pod, "main", "cat /note"))
			s.RequireWholeLog(pod)
		}
		var want []string
		for _, node := range Lab.Nodes {
			want = append(want, "attach "+node.Name, "mount "+node.Name, "unmount "+node.Name, "detach "+node.Name)
		}
		assert.Equal(t, want[:len(want)-2], disk.Events(), "one node at a time has the disk")
		assert.Equal(t, "1", s.Kubectl("get", "controllerrevisions", "-o", "go-template={{len .items}}"), "only the StatefulSet's own is left")
	})
}

func TestWithoutAVolumeThePauseWaitsForNeitherEarlierPodsEnd(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	template := WithoutInterim(SubjectPod("db"))
	w := s.Witness(template)
	old := s.StartSet(template)
	before, conn, versions := s.State(old), s.DialSubject(old), record[*corev1.Pod](s, &corev1.PodList{})

	m, pod := s.Succeeded(s.Begin(Live(old, Node2.Name)), v1alpha1.StrategyLive)

	s.RequireSame(AddressOf(pod, SubjectPort), before)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	gone := sets.New[types.UID]()
	for _, version := range versions() {
		if grace := version.DeletionGracePeriodSeconds; grace != nil {
			assert.Zero(t, *grace, "the time given to %s", version.Name)
			gone.Insert(version.UID)
		}
	}
	assert.Equal(t, sets.New(old.UID, m.Status.Ledger.Sequence.PreviousPodUID), gone)
	w.CheckOwnGuarantees(m)
}

func TestAStatefulSetsPodNeverStartsColdThoughAllOfDroverRestarts(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	template := WithoutInterim(SubjectPod("db"))
	w := s.Witness(template)
	pod := s.StartSet(template)
	before := s.State(pod)
	s.Kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":["`+KeepFinalizer+`"]}}`)
	m := s.AwaitPhase(s.Begin(Live(pod, Node2.Name)), v1alpha1.PhaseReplacing)
	Await(s, pod, "deleted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })

	start := StopController(t)
	Restart(t, Node1, cluster.Agent)
	Restart(t, Node2, cluster.Agent)
	s.Kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":null}}`)
	Eventually(t, func() error {
		err := API.Get(t.Context(), client.ObjectKeyFromObject(pod), &corev1.Pod{})
		return Expect(err != nil, "the old pod is still there")
	})
	awaitOwnerRefused(s)
	// The target has all that it needs.
	Stop(t, Node1, cluster.Agent)
	start()

	m = s.AwaitPhase(m, v1alpha1.PhaseSucceeded)
	s.RequireSame(AddressOf(s.Pod(pod.Name), SubjectPort), before)
	require.NoError(t, Node1.Services.Start(cluster.Agent))
	w.CheckOwnGuarantees(m)
}

func TestAPodThatTheTargetCannotRestoreIsRestoredWhereItWas(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	template := WithLog(SubjectPod("db"), volume)
	w := s.Witness(template)
	pod := s.StartSet(template)
	before, conn := s.State(pod), s.DialSubject(pod)
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	Cordon(t, Node1)

	m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonRestoreFailed)

	assert.Contains(t, m.Status.Message, "restored from its checkpoint as db-0 on node1")
	back := s.Pod(pod.Name)
	assert.Equal(t, Node1.Name, back.Spec.NodeName)
	assert.Equal(t, pod.OwnerReferences, back.OwnerReferences)
	s.RequireSame(AddressOf(back, SubjectPort), before)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	s.RequireWholeLog(back)
	w.CheckOwnGuarantees(m)
	assert.Empty(t, On(t, Node2, `ls -d /var/lib/drover/staging/"$1"* 2>/dev/null || :`, string(m.UID)))
}

func TestASequentialMoveReachesItsTargetThoughThatAgentIsKilledInTheRestore(t *testing.T) {
	s := NewSpace(t)
	template := WithoutInterim(SubjectPod("db"))
	w := s.Witness(template)
	pod := s.StartSet(template)
	before, conn := s.State(pod), s.DialSubject(pod)
	stall := StallAt(t, Node2, AfterRestore)
	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()

	Restart(t, Node2, cluster.Agent)
	stall.Lift()

	m, _ = s.Succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, v1alpha1.ReasonAgentRestarted, m.Status.Ledger.Sequence.Setback.Reason)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	w.CheckOwnGuarantees(m)
}

func TestAPodWhoseClaimHasASecondUserIsNotDeleted(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	pod := WithLog(SubjectPod("db"), volume)
	w := s.Witness(pod)
	pod = s.Start(pod)
	stall := StallAt(t, Node1, AfterDump)
	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	second := SubjectPod("backup")
	Mount(second, "data", volume)
	s.Create(second)
	stall.Lift()

	m = w.CheckOwnGuarantees(s.FailedWith(m, v1alpha1.ReasonUnsupportedVolume))

	assert.Nil(t, m.Status.Checkpoint)
	assert.Contains(t, m.Status.Message, "pod backup uses it too")
	assert.Contains(t, requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume).Status.Message, "pod backup uses it too")
}

func TestAPodGoesToNoNodeThatCannotAttachItsClaim(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	other, _ := s.Claim("other", corev1.ReadWriteOnce)
	limitDisks(t, Node2, 1)
	occupant := WithLog(SubjectPod("occupant"), other)
	occupant.Spec.NodeName = Node2.Name
	s.Create(occupant)
	template := WithLog(SubjectPod("db"), volume)
	pod := s.Start(Preferring(Node2, template))
	s.Pod(occupant.Name)

	assert.Contains(t, requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonTargetFull).Status.Message, "its limit is 1")

	m, moved := s.Succeeded(s.Begin(Live(pod, "")), v1alpha1.StrategyLive)
	assert.Equal(t, Node3.Name, moved.Spec.NodeName)
	assert.EqualValues(t, 1, m.Status.Ledger.Sequence.Tries)
}

func TestAPodThatNeitherNodeCanRestoreStartsAfreshAndSaysSo(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(WithoutInterim(SubjectPod("doomed")))
	before := s.State(pod)
	AtCRIUStage(t, Node1, AfterRestore, "exit 1")
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")

	m := s.FailedWith(s.Begin(Spec{PodName: pod.Name, TargetNode: Node2.Name, KeepName: new(true)}), v1alpha1.ReasonCheckpointLost)

	assert.Equal(t, v1alpha1.StrategyHandoff, m.Status.Strategy)
	assert.Contains(t, m.Status.Message, "started afresh, after RestoreFailed")
	assert.NotEqual(t, before.Instance, s.State(s.Pod(pod.Name)).Instance)
}

func TestAStoredPodThawsIfTheControllerNeverTakesItsCheckpoint(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	template := WithoutInterim(SubjectPod("db"))
	w := s.Witness(template)
	pod := s.StartSet(template)
	before := s.State(pod)
	stall := StallAt(t, Node1, AfterDump)
	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	start := StopController(t)
	stall.Lift()

	Await(s, m, "stored", func(m *Migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceStored })
	Await(s, m, "taken back", func(m *Migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceUndone })
	s.RequireRunsOn(pod, before)

	start()
	m, _ = s.Succeeded(m, v1alpha1.StrategyLive)
	w.CheckOwnGuarantees(m)
}

func TestAStatefulSetsHandoffIsAStopAndStartAndItsRolloutARefusal(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	old := s.StartSet(SubjectPod("db"))
	before, versions := s.State(old), record[*corev1.Pod](s, &corev1.PodList{})

	m, pod := s.Succeeded(s.Begin(Spec{PodName: old.Name, TargetNode: Node3.Name, Terms: Terms{Strategy: v1alpha1.StrategyHandoff}}), v1alpha1.StrategyHandoff)

	assert.Contains(t, m.Status.Message, "ordered stop and start")
	assert.Equal(t, []string{old.Name, Node3.Name}, []string{pod.Name, pod.Spec.NodeName})
	assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
	assert.NotEqual(t, before.Instance, s.State(pod).Instance)
	for _, version := range versions() {
		assert.True(t, version.Name == old.Name || version.Status.Phase != corev1.PodRunning, "the placeholder %s ran", version.Name)
	}

	s.Kubectl("patch", "statefulset", "db", "-p", `{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null},"template":{"metadata":{"annotations":{"new":"revision"}}}}}`)
	requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonRolloutPending)
}

func TestEachKindOfClaimMovesOrIsRefused(t *testing.T) {
	t.Parallel()
	for mode, sequential := range map[corev1.PersistentVolumeAccessMode]bool{corev1.ReadWriteMany: false, corev1.ReadWriteOnce: true} {
		t.Run(fmt.Sprint("a Deployment with ", mode), func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			volume, _ := s.Claim("data", mode)
			template := WithLog(SubjectPod("web"), volume)
			w := s.Witness(template)
			s.Create(DeploymentOf(template, 1))
			old := &s.AwaitPods(1)[0]

			m, pod := s.Succeeded(s.Begin(Live(old, "")), v1alpha1.StrategyLive)

			assert.Equal(t, sequential, m.Status.Sequential)
			assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
			s.RequireWholeLog(pod)
			w.CheckOwnGuarantees(m)
			s.AwaitPods(1)
		})
	}
	t.Run("local", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		s.Bind("data", corev1.ReadWriteOnce, corev1.PersistentVolumeSpec{
			PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: On(t, Node1, "mktemp -d")}},
			NodeAffinity:           onlyOnNode1(),
		})
		pod := s.Start(WithLog(SubjectPod("local"), Claimed("data")))
		m := requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume)
		assert.Contains(t, m.Status.Message, "claim data")
	})
}

func onlyOnNode1() *corev1.VolumeNodeAffinity {
	term := Preferring(Node1, &corev1.Pod{}).Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].Preference
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}}}
}

// awaitOwnerRefused waits until a workload's controller has met a reservation, which leaves no event.
func awaitOwnerRefused(s *Space) {
	s.Helper()
	Eventually(s.T, func() error {
		logged := On(s.T, Lab.ControlPlane, `grep -F "$1" /var/log/kube-controller-manager.log || :`, s.Namespace)
		return Expect(strings.Contains(logged, "is moving the pod that this one would replace"), "the StatefulSet has not been refused")
	})
}
