package e2e

import (
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	. "drover.dev/drover/test/harness"
)

// moveByStandby requires the standby to carry the move out, and returns the new pod.
func moveByStandby(s *Space, pod *corev1.Pod, m, standby *Migration) (*Migration, *corev1.Pod) {
	s.Helper()
	m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	require.Equal(s, standby.Name, m.Status.Standby, m.Status.Message)
	assert.Equal(s, standby.Status.TargetNode, moved.Spec.NodeName)
	assert.Equal(s, pod.Labels, moved.Labels)
	assert.Equal(s, pod.OwnerReferences, moved.OwnerReferences)
	s.RequireNothingLeft(standby)
	return m, moved
}

func TestAWarmStandbyIsCountedByNobodyAndCarriesAnEvictionOut(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(WithStandby(v1alpha1.StandbyWarm, SubjectPod("app", "--memory=128")), 1))
	budget := &policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Name: "app"}, Spec: policyv1.PodDisruptionBudgetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": "app"}}, MaxUnavailable: new(intstr.FromInt(1)),
	}}
	s.Create(budget)
	service := s.Expose("app")
	pod := s.PodOf("app")
	before, conn := s.State(pod), s.DialSubject(pod)
	s.Kubectl("label", "pod", pod.Name, "late=label")
	pod = s.Pod(pod.Name)
	standby := s.AwaitStandby(pod)

	var endpoints discoveryv1.EndpointSliceList
	require.NoError(t, API.List(t.Context(), &endpoints, client.InNamespace(s.Namespace)))
	for _, slice := range endpoints.Items {
		assert.Len(t, slice.Endpoints, 1)
	}
	assert.EqualValues(t, 1, Await(s, budget, "synced", func(b *policyv1.PodDisruptionBudget) bool { return b.Status.DisruptionsAllowed == 1 }).Status.ExpectedPods)
	assert.Contains(t, s.Kubectl("drover", "check", pod.Name), "Live")
	Eventually(t, func() error {
		age := sample(controllerMetrics(t), `drover_workload_standby_age_seconds{namespace="`+s.Namespace+`",workload="Deployment/app"}`)
		return Expect(age > 0 && age < 60, "the standby's age is %v", age)
	})

	watch := Lab.Kubectl(t.Context(), "drover", "status", "-n", s.Namespace, pod.Name, "--watch")
	shown, err := watch.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, watch.Start())
	_, err = shown.Read(make([]byte, 1))
	require.NoError(t, err)

	require.True(t, apierrors.IsTooManyRequests(s.Evict(pod.Name)))
	m, moved := moveByStandby(s, pod, migrationOf(s, pod), standby)
	story, err := io.ReadAll(shown)
	require.NoError(t, errors.Join(err, watch.Wait()))
	assert.Contains(t, string(story), "Succeeded")
	assert.Less(t, m.Status.Source.SentBytes, standby.Status.Source.SentBytes/2)
	s.RequireSame(service, before)
	assert.Equal(t, before.Instance, s.AskOver(conn))
	assert.NotEqual(t, moved.Spec.NodeName, s.AwaitStandby(moved).Status.TargetNode)
}

func TestNeitherMoveOfAStatefulSetsPodWithAStandbyCopiesItsMemory(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.StartSet(WithStandby(v1alpha1.StandbyWarm, SubjectPod("db", "--memory=128")))
	before, standby := s.State(pod), s.AwaitStandby(pod)

	m, moved := s.Succeeded(s.Begin(Live(pod, standby.Status.TargetNode)), v1alpha1.StrategyLive)

	require.Equal(t, standby.Name, m.Status.Standby, m.Status.Message)
	assert.Equal(t, pod.Name, moved.Name)
	second := secondMoves(s)
	require.Len(t, second, 1)
	assert.Less(t, m.Status.Source.SentBytes, standby.Status.Source.SentBytes/2)
	assert.Less(t, second[0].Status.Source.SentBytes, standby.Status.Source.SentBytes/2)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	s.RequireNothingLeft(standby)
	requireNoSecondMoveLeft(s)
}

func TestCheckpointsDisturbNoProgramAndAMoveFollowsThem(t *testing.T) {
	t.Parallel()
	for name, adjust := range map[string]func(*corev1.Pod) *corev1.Pod{"interim": func(pod *corev1.Pod) *corev1.Pod { return pod }, "sequential": WithoutInterim} {
		t.Run(name, func(t *testing.T) {
			if name != "interim" {
				Long(t)
			}
			t.Parallel()
			s := NewSpace(t)
			pod := s.StartSet(adjust(WithStandby("2s", SubjectPod("db"))))
			before, conn := s.State(pod), s.DialSubject(pod)
			stop := s.KeepAsking("GET", AddressOf(pod, SubjectPort), "/hit/client")
			first := s.AwaitStandby(pod)
			for range 10 {
				s.Shell(pod, "main", "echo line >>/note")
			}
			standby := s.AwaitStandby(pod)
			_, errs := stop()
			assert.Empty(t, errs)
			Eventually(t, func() error {
				tables := On(t, Node1, EachTask+`nsenter --target "$pid" --net nft list tables; done`, string(pod.UID), "sandbox")
				return Expect(!strings.Contains(tables, "drover-lock"), "the lock's rules stay between checkpoints")
			})
			assert.Equal(t, first.UID, standby.UID)
			assert.Nil(t, standby.Status.Source.Standby.Setback)
			assert.Equal(t, before.Instance, s.AskOver(conn))

			_, moved := moveByStandby(s, pod, s.BeginAsGiven(Spec{PodName: pod.Name}), standby)
			assert.Equal(t, pod.Name, moved.Name)
			s.RequireSame(AddressOf(moved, SubjectPort), before)
			assert.Equal(t, "10", s.Shell(moved, "main", "wc -l </note"))
		})
	}
}

func TestAStandbyIsReplacedMakesWayAndGoesWhenUnasked(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(WithStandby("3s", SubjectPod("app")), 1))
	pod := s.PodOf("app")
	before, lost := s.State(pod), s.AwaitStandby(pod)
	require.NoError(t, s.Evict(lost.Status.TargetPod))
	var standby *Migration
	Eventually(t, func() error {
		standby = s.AwaitStandby(pod)
		return Expect(standby.UID != lost.UID, "it has not been replaced")
	})
	s.RequireNodesClean(lost)

	elsewhere := Lab.Nodes[slices.IndexFunc(Lab.Nodes, func(n *cluster.Machine) bool {
		return n.Name != pod.Spec.NodeName && n.Name != standby.Status.TargetNode
	})]
	pod = s.MoveAsGiven(pod, elsewhere)
	s.RequireNodesClean(standby)
	standby = s.AwaitStandby(pod)
	s.Kubectl("annotate", "pod", pod.Name, v1alpha1.AnnotationStandby+"-")
	s.AwaitPods(1)
	s.RequireNodesClean(standby)
	s.RequireRunsOn(pod, before)
}

func TestAPodIsToldWhyItHasNoStandby(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteMany)
	for want, pod := range map[string]*corev1.Pod{
		"volume-ahead":          WithStandby("10s", WithLog(SubjectPod("writer"), volume)),
		"neither warm nor none": WithStandby("often", SubjectPod("malformed")),
		"runtimeClassName":      WithStandby(v1alpha1.StandbyWarm, StockPodOn("stock", Node1)),
	} {
		s.Start(pod)
		Eventually(t, func() error {
			told := s.Kubectl("events", "--for", "pod/"+pod.Name)
			return Expect(strings.Contains(told, "StandbyFailed") && strings.Contains(told, want), "%s", told)
		})
	}

	allowed := WithStandby("10s", WithLog(SubjectPod("allowed"), volume))
	allowed.Annotations[allow.Annotation] = string(allow.VolumeAhead)
	assert.NotNil(t, s.AwaitStandby(s.Start(allowed)).Status.Source.Standby.CheckpointAt)
}

const execPort = 9090

// execFiler runs a second filer in a session of kubectl exec.
func execFiler(s *Space, pod *corev1.Pod) (end func()) {
	s.Helper()
	session := Lab.Kubectl(s.Context(), "exec", "-n", s.Namespace, pod.Name, "--", "sh", "-c", "echo $$ >/ram/pid; exec /proc/1/exe "+strconv.Itoa(execPort))
	require.NoError(s, session.Start())
	s.Get(AddressOf(pod, execPort), "/cat?arg=/dev/null")
	return func() {
		s.Shell(pod, "main", "kill -9 $(cat /ram/pid)")
		require.Error(s, session.Wait())
	}
}

func TestWhatAnExecWritesThroughAMappingReachesTheStandby(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(WithStandby(v1alpha1.StandbyWarm, s.FilerPod("mapped", "main")))
	f := s.Filers(&pod)[0]
	f.Sh("printf 'unset' >/disk/mapped")
	s.AwaitStandby(pod)
	end := execFiler(s, pod)
	for _, step := range []string{"open?arg=/disk/mapped&arg=rw", "map?arg=/disk/mapped&arg=rw", "poke?arg=/disk/mapped&arg=first"} {
		s.Get(AddressOf(pod, execPort), "/"+step)
	}
	standby := s.AwaitStandby(pod)
	// The page is still dirty, so this leaves the file's times as they are.
	s.Get(AddressOf(pod, execPort), "/poke?arg=/disk/mapped&arg=later")
	end()

	_, pod = moveByStandby(s, pod, s.BeginAsGiven(Spec{PodName: pod.Name}), standby)

	assert.Equal(t, "later", f.Do("cat", "/disk/mapped"))
}

func TestCheckpointsGoOnBesideAnExec(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(WithStandby("2s", s.FilerPod("visited", "main")))
	s.AwaitStandby(pod)
	end := execFiler(s, pod)

	s.AwaitStandby(pod)

	s.Get(AddressOf(pod, execPort), "/cat?arg=/dev/null")
	end()
}
