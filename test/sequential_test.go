package test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// preferring has the scheduler put a workload's pods on that node while it can.
func preferring(node *cluster.Machine, pod *corev1.Pod) *corev1.Pod {
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
		Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Name}},
		}},
	}}}}
	return pod
}

func statefulSetOf(pod *corev1.Pod) *appsv1.StatefulSet {
	return &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec:       appsv1.StatefulSetSpec{ServiceName: pod.Name, Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: templateOf(pod)},
	}
}

// startSet returns the one pod of a StatefulSet, on node1.
func (s *space) startSet(template *corev1.Pod) *corev1.Pod {
	s.Helper()
	s.create(statefulSetOf(preferring(node1, template)))
	pod := s.pod(template.Name + "-0")
	require.Equal(s, node1.Name, pod.Spec.NodeName)
	return pod
}

// withLog adds a container that keeps appending the next number to an open file on the volume.
func withLog(pod *corev1.Pod, volume corev1.VolumeSource) *corev1.Pod {
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "writer", Image: subjectImage, Command: []string{
		"sh", "-c", `trap exit TERM; exec 3>>/data/log; while :; do let n++; echo $n >&3; sleep 0.05; done`,
	}})
	mount(pod, "data", volume)
	// The kubelet then changes the open file's mode whenever it mounts the volume.
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{FSGroup: new(int64(2000))}
	return pod
}

// requireWholeLog requires the log to grow, with no number lost or repeated.
func (s *space) requireWholeLog(pod *corev1.Pod) {
	s.Helper()
	read := func() []string { return strings.Fields(s.shell(pod, "writer", "cat /data/log")) }
	before := len(read())
	eventually(s.T, func() error { return expect(len(read()) > before, "the log does not grow") })
	for i, line := range read() {
		require.Equal(s, strconv.Itoa(i+1), line)
	}
}

func TestAStatefulSetsPodKeepsItsNameVolumeMemoryAndConnections(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		volume, disk := s.claim("data", map[v1alpha1.Engine]corev1.PersistentVolumeAccessMode{
			v1alpha1.EngineCRIU: corev1.ReadWriteOnce, v1alpha1.EngineKubelet: corev1.ReadWriteOncePod,
		}[engine])
		template := onRuntime(withLog(subjectPod("db"), volume))
		w := s.witness(template)
		pod := s.startSet(template)
		before, conn := s.state(pod), s.dialSubject(pod)
		s.shell(pod, "main", "echo kept >/note")

		for _, to := range []string{node2.Name, node3.Name} {
			old := pod
			var m *migration
			m, pod = s.succeeded(s.begin(live(pod, to)), v1alpha1.StrategyLive)

			w.checkOwnGuarantees(m)
			t.Logf("frozen for %d ms: %s", m.Status.FrozenMilliseconds, m.Status.Message)
			assert.True(t, m.Status.Sequential)
			assert.Equal(t, []string{"db-0", "db-0", "db"}, []string{pod.Name, pod.Spec.Hostname, pod.Spec.Subdomain})
			assert.Equal(t, old.Labels, pod.Labels)
			assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
			gap := s.requireSame(addressOf(pod, subjectPort), before).LongestGap
			assert.Positive(t, m.Status.FrozenMilliseconds)
			assert.LessOrEqual(t, m.Status.FrozenMilliseconds, gap.Milliseconds()+1000)
			assert.Equal(t, before.Instance, s.askOver(conn))
			assert.Positive(t, m.Status.Connections.Kept)
			assert.Equal(t, "kept", s.shell(pod, "main", "cat /note"))
			s.requireWholeLog(pod)
		}
		var want []string
		for _, node := range lab.Nodes {
			want = append(want, "attach "+node.Name, "mount "+node.Name, "unmount "+node.Name, "detach "+node.Name)
		}
		assert.Equal(t, want[:len(want)-2], disk.events(), "one node at a time has the disk")
		assert.Equal(t, "1", s.kubectl("get", "controllerrevisions", "-o", "go-template={{len .items}}"), "only the StatefulSet's own is left")
	})
}

func TestAStatefulSetsPodNeverStartsColdThoughAllOfDroverRestarts(t *testing.T) {
	long(t)
	s := newSpace(t)
	template := subjectPod("db")
	w := s.witness(template)
	pod := s.startSet(template)
	before := s.state(pod)
	s.kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":["`+keepFinalizer+`"]}}`)
	m := s.awaitPhase(s.begin(live(pod, node2.Name)), v1alpha1.PhaseReplacing)
	await(s, pod, "deleted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })

	start := stopController(t)
	restart(t, node1, cluster.Agent)
	restart(t, node2, cluster.Agent)
	s.kubectl("patch", "pod", pod.Name, "-p", `{"metadata":{"finalizers":null}}`)
	eventually(t, func() error {
		err := api.Get(t.Context(), client.ObjectKeyFromObject(pod), &corev1.Pod{})
		return expect(err != nil && strings.Contains(s.kubectl("get", "events"), "is moving the pod that this one would replace"), "the StatefulSet has not been refused")
	})
	// The target has all that it needs.
	stop(t, node1, cluster.Agent)
	start()

	m = s.awaitPhase(m, v1alpha1.PhaseSucceeded)
	s.requireSame(addressOf(s.pod(pod.Name), subjectPort), before)
	require.NoError(t, node1.Services.Start(cluster.Agent))
	w.checkOwnGuarantees(m)
}

func TestAPodThatTheTargetCannotRestoreIsRestoredWhereItWas(t *testing.T) {
	long(t)
	s := newSpace(t)
	volume, _ := s.claim("data", corev1.ReadWriteOnce)
	template := withLog(subjectPod("db"), volume)
	w := s.witness(template)
	pod := s.startSet(template)
	before, conn := s.state(pod), s.dialSubject(pod)
	atCRIUStage(t, node2, afterRestore, "exit 1")
	cordon(t, node1)

	m := s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonRestoreFailed)

	assert.Contains(t, m.Status.Message, "restored from its checkpoint as db-0 on node1")
	back := s.pod(pod.Name)
	assert.Equal(t, node1.Name, back.Spec.NodeName)
	assert.Equal(t, pod.OwnerReferences, back.OwnerReferences)
	s.requireSame(addressOf(back, subjectPort), before)
	assert.Equal(t, before.Instance, s.askOver(conn))
	s.requireWholeLog(back)
	w.checkOwnGuarantees(m)
	assert.Empty(t, on(t, node2, `ls -d /var/lib/drover/staging/"$1"* 2>/dev/null || :`, string(m.UID)))
}

func TestASequentialMoveReachesItsTargetThoughThatAgentIsKilledInTheRestore(t *testing.T) {
	long(t)
	s := newSpace(t)
	template := subjectPod("db")
	w := s.witness(template)
	pod := s.startSet(template)
	before, conn := s.state(pod), s.dialSubject(pod)
	stall := stallAt(t, node2, afterRestore)
	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()

	restart(t, node2, cluster.Agent)
	stall.lift()

	m, _ = s.succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, v1alpha1.ReasonAgentRestarted, m.Status.Ledger.Sequence.Setback.Reason)
	assert.Equal(t, before.Instance, s.askOver(conn))
	w.checkOwnGuarantees(m)
}

func TestAPodWhoseClaimHasASecondUserIsNotDeleted(t *testing.T) {
	long(t)
	s := newSpace(t)
	volume, _ := s.claim("data", corev1.ReadWriteOnce)
	pod := withLog(subjectPod("db"), volume)
	w := s.witness(pod)
	pod = s.start(pod)
	stall := stallAt(t, node1, afterDump)
	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	second := subjectPod("backup")
	mount(second, "data", volume)
	s.create(second)
	stall.lift()

	m = w.checkOwnGuarantees(s.failed(m, v1alpha1.ReasonUnsupportedVolume))

	assert.Nil(t, m.Status.Checkpoint)
	assert.Contains(t, m.Status.Message, "pod backup uses it too")
	assert.Contains(t, s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume).Status.Message, "pod backup uses it too")
}

func TestAPodGoesToNoNodeThatCannotAttachItsClaim(t *testing.T) {
	long(t)
	s := newSpace(t)
	volume, _ := s.claim("data", corev1.ReadWriteOnce)
	other, _ := s.claim("other", corev1.ReadWriteOnce)
	limitDisks(t, node2, 1)
	occupant := withLog(subjectPod("occupant"), other)
	occupant.Spec.NodeName = node2.Name
	s.create(occupant)
	template := withLog(subjectPod("db"), volume)
	pod := s.start(preferring(node2, template))
	s.pod(occupant.Name)

	assert.Contains(t, s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonTargetFull).Status.Message, "its limit is 1")

	m, moved := s.succeeded(s.begin(live(pod, "")), v1alpha1.StrategyLive)
	assert.Equal(t, node3.Name, moved.Spec.NodeName)
	assert.EqualValues(t, 1, m.Status.Ledger.Sequence.Tries)
}

func TestAPodThatNeitherNodeCanRestoreStartsAfreshAndSaysSo(t *testing.T) {
	long(t)
	s := newSpace(t)
	pod := s.start(subjectPod("doomed"))
	before := s.state(pod)
	atCRIUStage(t, node1, afterRestore, "exit 1")
	atCRIUStage(t, node2, afterRestore, "exit 1")

	m := s.failed(s.begin(spec{PodName: pod.Name, TargetNode: node2.Name, KeepName: true}), v1alpha1.ReasonCheckpointLost)

	assert.Equal(t, v1alpha1.StrategyHandoff, m.Status.Strategy)
	assert.Contains(t, m.Status.Message, "started afresh, after RestoreFailed")
	assert.NotEqual(t, before.Instance, s.state(s.pod(pod.Name)).Instance)
}

func TestAStoredPodThawsIfTheControllerNeverTakesItsCheckpoint(t *testing.T) {
	long(t)
	s := newSpace(t)
	template := subjectPod("db")
	w := s.witness(template)
	pod := s.startSet(template)
	before := s.state(pod)
	stall := stallAt(t, node1, afterDump)
	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	start := stopController(t)
	stall.lift()

	await(s, m, "stored", func(m *migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceStored })
	await(s, m, "taken back", func(m *migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceUndone })
	s.requireRunsOn(pod, before)

	start()
	m, _ = s.succeeded(m, v1alpha1.StrategyLive)
	w.checkOwnGuarantees(m)
}

func TestAStatefulSetsHandoffIsAStopAndStartAndItsRolloutARefusal(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	old := s.startSet(subjectPod("db"))
	before, versions := s.state(old), record[*corev1.Pod](s, &corev1.PodList{})

	m, pod := s.succeeded(s.begin(spec{PodName: old.Name, TargetNode: node3.Name, Strategy: v1alpha1.StrategyHandoff}), v1alpha1.StrategyHandoff)

	assert.Contains(t, m.Status.Message, "ordered stop and start")
	assert.Equal(t, []string{old.Name, node3.Name}, []string{pod.Name, pod.Spec.NodeName})
	assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
	assert.NotEqual(t, before.Instance, s.state(pod).Instance)
	for _, version := range versions() {
		assert.True(t, version.Name == old.Name || version.Status.Phase != corev1.PodRunning, "the placeholder %s ran", version.Name)
	}

	s.kubectl("patch", "statefulset", "db", "-p", `{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null},"template":{"metadata":{"annotations":{"new":"revision"}}}}}`)
	s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonRolloutPending)
}

func TestEachKindOfClaimMovesOrIsRefused(t *testing.T) {
	long(t)
	t.Parallel()
	for mode, sequential := range map[corev1.PersistentVolumeAccessMode]bool{corev1.ReadWriteMany: false, corev1.ReadWriteOnce: true} {
		t.Run(fmt.Sprint("a Deployment with ", mode), func(t *testing.T) {
			t.Parallel()
			s := newSpace(t)
			volume, _ := s.claim("data", mode)
			template := withLog(subjectPod("web"), volume)
			w := s.witness(template)
			s.create(deploymentOf(template, 1))
			old := &s.awaitPods(1)[0]

			m, pod := s.succeeded(s.begin(live(old, "")), v1alpha1.StrategyLive)

			assert.Equal(t, sequential, m.Status.Sequential)
			assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
			s.requireWholeLog(pod)
			w.checkOwnGuarantees(m)
			s.awaitPods(1)
		})
	}
	t.Run("local", func(t *testing.T) {
		t.Parallel()
		s := newSpace(t)
		s.bind("data", corev1.ReadWriteOnce, corev1.PersistentVolumeSpec{
			PersistentVolumeSource: corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: on(t, node1, "mktemp -d")}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
				preferring(node1, &corev1.Pod{}).Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].Preference,
			}}},
		})
		pod := s.start(withLog(subjectPod("local"), claimed("data")))
		m := s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume)
		assert.Contains(t, m.Status.Message, "claim data")
	})
}
