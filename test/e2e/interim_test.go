package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// knowingItsName has the pod fail its readiness probe unless its variable and its file both give that name.
func knowingItsName(name string, pod *corev1.Pod) *corev1.Pod {
	own := func() *corev1.ObjectFieldSelector { return &corev1.ObjectFieldSelector{FieldPath: "metadata.name"} }
	Mount(pod, "about", corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{Items: []corev1.DownwardAPIVolumeFile{{Path: "name", FieldRef: own()}}}})
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "POD", ValueFrom: &corev1.EnvVarSource{FieldRef: own()}}}
	pod.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{Exec: Script(fmt.Sprintf(`test "$POD $(cat /about/name)" = "%[1]s %[1]s"`, name))})
	return pod
}

// beginToInterim returns once the program runs in its interim pod on node2. It stays there until goOn.
func beginToInterim(s *Space, old *corev1.Pod) (m *Migration, interim *corev1.Pod, goOn func()) {
	s.Helper()
	s.Kubectl("patch", "pod", old.Name, "-p", `{"metadata":{"finalizers":["`+KeepFinalizer+`"]}}`)
	m = Await(s, s.BeginAsGiven(Spec{PodName: old.Name, TargetNode: Node2.Name}), "in its interim pod", func(m *Migration) bool {
		return m.Status.Retiring() && m.Status.CurrentTarget().CleanedUp && m.Status.CurrentSource().CleanedUp || m.Status.Phase.Final()
	})
	require.True(s, m.Status.ViaInterim(), m.Status.Message)
	return m, s.Pod(m.Status.TargetPod), func() { s.Kubectl("patch", "pod", old.Name, "-p", `{"metadata":{"finalizers":null}}`) }
}

// secondMoves lists the moves within the target.
func secondMoves(s *Space) []Migration {
	s.Helper()
	var all v1alpha1.PodMigrationList
	require.NoError(s, API.List(s.Context(), &all, client.InNamespace(s.Namespace)))
	return slices.DeleteFunc(all.Items, func(m Migration) bool { return !m.Renames() })
}

func requireNoSecondMoveLeft(s *Space) {
	s.Helper()
	for _, m := range secondMoves(s) {
		s.RequireNothingLeft(&m)
	}
}

func TestAPodKeepsItsNameByTwoShortMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		template := onRuntime(knowingItsName("db-0", SubjectPod("db")))
		template.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{
			{TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: template.Labels}},
		}}}
		w := s.Witness(template)
		old := s.StartSet(template)
		before, conn := s.State(old), s.DialSubject(old)
		s.Shell(old, "main", "echo kept >/note")
		budget(s, "db", 0, 1)

		m, pod := s.Succeeded(s.Begin(Live(old, Node2.Name)), v1alpha1.StrategyLive)

		w.CheckOwnGuarantees(m)
		requireNoSecondMoveLeft(s)
		assert.False(t, m.Status.Sequential)
		assert.Contains(t, m.Status.Message, "paused twice")
		assert.Equal(t, []string{"db-0", "db-", "db-0", "db"}, []string{pod.Name, pod.GenerateName, pod.Spec.Hostname, pod.Spec.Subdomain})
		assert.Equal(t, old.Labels, pod.Labels)
		assert.Equal(t, old.OwnerReferences, pod.OwnerReferences)
		assert.Equal(t, old.Spec.Volumes, pod.Spec.Volumes)
		assert.Equal(t, old.Spec.Containers, pod.Spec.Containers)
		assert.NotContains(t, pod.Annotations, v1alpha1.AnnotationName)
		s.RequireSame(AddressOf(old, SubjectPort), before)
		assert.Equal(t, before.Instance, s.AskOver(conn))
		assert.Zero(t, m.Status.Connections.Reset)
		assert.Equal(t, "kept", s.Shell(pod, "main", "cat /note"))
		s.AwaitPods(1)
		assert.Len(t, strings.Split(s.Kubectl("drover", "status"), "\n"), 2, "the user asked for one move")
	})
}

func TestAProgramRunsInItsInterimPodWhileDroverIsDown(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	template := knowingItsName("db-0", SubjectPod("db"))
	w := s.Witness(template)
	old := s.StartSet(template)
	before, conn := s.State(old), s.DialSubject(old)
	m, interim, goOn := beginToInterim(s, old)

	start := StopController(t)
	goOn()
	awaitOwnerRefused(s)
	assert.Equal(t, "db-0 db-0 db-0", s.Shell(interim, "main", `echo $POD $(cat /about/name) $(hostname)`))
	assert.Equal(t, before.Instance, s.AskOver(conn))

	// The one agent is both the source and the target of the move that it dies in.
	stall := StallAt(t, Node2, AfterRestore)
	start()
	stall.AwaitReached()
	Restart(t, Node2, cluster.Agent)
	stall.Lift()

	m, pod := s.Succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, "db-0", pod.Name)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	w.CheckOwnGuarantees(m)
	requireNoSecondMoveLeft(s)
}

// fillNode leaves the node room for exactly so many more CPUs.
func fillNode(s *Space, node *cluster.Machine, left resource.Quantity) {
	s.Helper()
	var object corev1.Node
	var pods corev1.PodList
	require.NoError(s, API.Get(s.Context(), client.ObjectKey{Name: node.Name}, &object))
	require.NoError(s, API.List(s.Context(), &pods, client.MatchingFields{"spec.nodeName": node.Name}))
	free := object.Status.Allocatable.Cpu()
	free.Sub(left)
	for _, pod := range pods.Items {
		free.Sub(*pod.Spec.Containers[0].Resources.Requests.Cpu())
	}
	filler := StockPodOn("filler", node)
	filler.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: *free}
	s.Start(filler)
}

func TestAPodKeepsItsNameOnANodeWithRoomForOnlyOne(t *testing.T) {
	Long(t)
	request := resource.MustParse("300m")
	start := func(t *testing.T) (*Witness, *corev1.Pod) {
		pod, cpu := SubjectPod("large"), corev1.ResourceList{corev1.ResourceCPU: request}
		pod.Spec.Containers[0].Resources = corev1.ResourceRequirements{Requests: cpu, Limits: cpu}
		w := NewSpace(t).Witness(pod)
		w.Create(&corev1.LimitRange{ObjectMeta: metav1.ObjectMeta{Name: "defaults"}, Spec: corev1.LimitRangeSpec{
			Limits: []corev1.LimitRangeItem{{Type: corev1.LimitTypeContainer, Default: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("2")}}},
		}})
		return w, w.Start(pod)
	}
	t.Run("from the start", func(t *testing.T) {
		w, old := start(t)
		fillNode(w.Space, Node2, request)
		assert.Contains(t, w.Kubectl("drover", "check", old.Name, "--to", Node2.Name), "no room for two such pods")

		m, pod := w.Succeeded(w.BeginAsGiven(Spec{PodName: old.Name, TargetNode: Node2.Name}), v1alpha1.StrategyLive)

		assert.Equal(t, old.Name, pod.Name)
		assert.Contains(t, m.Status.Message, "no room for two such pods")
		w.CheckOwnGuarantees(m)
	})
	t.Run("once the program is there", func(t *testing.T) {
		w, old := start(t)
		instance, conn := w.State(old).Instance, w.DialSubject(old)
		m, _, goOn := beginToInterim(w.Space, old)
		fillNode(w.Space, Node2, resource.Quantity{})
		goOn()

		m, pod := w.Succeeded(m, v1alpha1.StrategyLive)

		assert.Equal(t, []string{old.Name, ""}, []string{pod.Name, pod.GenerateName})
		assert.Equal(t, old.Spec.Containers, pod.Spec.Containers)
		assert.Equal(t, instance, w.AskOver(conn))
		w.CheckOwnGuarantees(m)
		requireNoSecondMoveLeft(w.Space)
	})
}

func TestABarePodThatCannotLeaveItsInterimPodKeepsItsStateAndSaysWhere(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.Start(SubjectPod("stuck"))
	before := s.State(old)
	m, interim, goOn := beginToInterim(s, old)
	s.Kubectl("annotate", "pod", interim.Name, v1alpha1.AnnotationBeforeMove+"=8080/refuse")
	goOn()

	m = s.FailedWith(m, v1alpha1.ReasonNameNotKept)

	assert.Contains(t, m.Status.Message, "is called "+interim.Name+" on node2")
	assert.Contains(t, m.Status.Message, "not now")
	assert.Empty(t, s.AwaitPods(1)[0].OwnerReferences)
	s.RequireSame(AddressOf(old, SubjectPort), before)
}

func TestAStatefulSetStartsAfreshAndIsToldSoIfItsInterimPodIsDeleted(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	old := s.StartSet(SubjectPod("db"))
	before := s.State(old)
	m, interim, goOn := beginToInterim(s, old)
	s.Kubectl("delete", "pod", interim.Name)
	goOn()

	s.FailedWith(m, v1alpha1.ReasonTargetLost)

	assert.NotEqual(t, before.Instance, s.State(s.Pod(old.Name)).Instance)
}

func TestADrainThatListedAnInterimPodOutlastsItsProgram(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	old := s.StartSet(SubjectPod("db"))
	before := s.State(old)
	_, interim, goOn := beginToInterim(s, old)
	Cordon(t, Node2)
	require.True(t, apierrors.IsTooManyRequests(s.Evict(interim.Name)))
	goOn()

	require.True(t, apierrors.IsNotFound(keepEvicting(s, interim.Name)))

	var left corev1.PodList
	require.NoError(t, API.List(t.Context(), &left, client.InNamespace(s.Namespace), client.MatchingFields{"spec.nodeName": Node2.Name}))
	assert.Empty(t, left.Items)
	s.RequireSame(AddressOf(s.Pod(old.Name), SubjectPort), before)
}
