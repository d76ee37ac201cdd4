package e2e

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

// keepEvicting retries as an evicter does, and returns the first answer that is not 429.
func keepEvicting(s *Space, name string) (err error) {
	s.Helper()
	Eventually(s.T, func() error {
		err = s.Evict(name)
		return Expect(!apierrors.IsTooManyRequests(err), "%v", err)
	})
	return err
}

// undumpable returns a pod that preflight refuses.
func undumpable(name string) *corev1.Pod { return SubjectPod(name, "--hold=userfaultfd") }

func TestKubectlDrainMovesEveryKindOfWorkload(t *testing.T) {
	s := NewSpace(t)
	// The webhook must outlast the drain of its own node.
	node, err := Lab.Node(ControllerPods(t)[0].Spec.NodeName)
	require.NoError(t, err)
	here := func(pod *corev1.Pod) *corev1.Pod { pod.Spec.NodeName = node.Name; return Preferring(node, pod) }
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	s.Create(DeploymentOf(here(SubjectPod("web")), 1))
	s.Create(DeploymentOf(here(undumpable("odd")), 1))
	s.Create(StatefulSetOf(here(WithLog(SubjectPod("db"), volume))))
	job := startJob(s, here(SubjectPod("job")))
	keeper := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "keeper"}}
	s.Create(keeper)
	bare := here(SubjectPod("notebook"))
	bare.Annotations = map[string]string{"made-by": "someone"}
	bare.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: keeper.Name, UID: keeper.UID}}
	Mount(bare, "scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.Create(bare)
	before, old := map[string]report.State{}, map[string]*corev1.Pod{}
	for _, app := range []string{"web", "db", "job", "notebook", "odd"} {
		old[app] = s.PodOf(app)
		require.Equal(t, node.Name, old[app].Spec.NodeName, app)
		before[app] = s.State(old[app])
	}
	conn, service := s.DialSubject(old["db"]), s.Expose("web")

	s.StockDrain(node, "--dry-run=server")
	require.Empty(t, s.Migrations(), "a dry run starts nothing")
	asked := s.KeepAsking(http.MethodGet, service, "/hit/client")
	s.StockDrain(node)

	answers, errs := asked()
	assert.Empty(t, errs)
	assert.Equal(t, []string{before["web"].Instance}, slices.Compact(answers))
	moves := s.Migrations()
	require.Len(t, moves, len(old), "each pod moves once")
	for app, was := range old {
		m := s.AwaitPhase(&moves[slices.IndexFunc(moves, func(m Migration) bool { return m.Spec.PodName == was.Name })], v1alpha1.PhaseSucceeded)
		t.Logf("%s: %s, frozen for %d ms", app, m.Status.Strategy, m.Status.FrozenMilliseconds)
		pod := s.PodOf(app)
		assert.Equal(t, m.Status.TargetPodUID, pod.UID, app)
		assert.NotEqual(t, node.Name, pod.Spec.NodeName, app)
		assert.Equal(t, was.Labels, pod.Labels, app)
		assert.Equal(t, was.OwnerReferences, pod.OwnerReferences, app)
		assert.Equal(t, app == "db" || app == "notebook", pod.Name == was.Name, app)
		if app == "odd" {
			assert.Equal(t, []string{"Handoff", "UnsupportedFile"}, []string{string(m.Status.Strategy), string(m.Status.Reason)})
			continue
		}
		s.RequireSame(AddressOf(pod, SubjectPort), before[app])
		assert.Positive(t, m.Status.FrozenMilliseconds, app)
		s.RequireNothingLeft(m)
	}
	assert.Equal(t, "someone", s.Pod(bare.Name).Annotations["made-by"])
	assert.Equal(t, before["db"].Instance, s.AskOver(conn))
	s.RequireWholeLog(s.PodOf("db"))
	finishJob(s, job, s.PodOf("job"))
	AwaitController(t)
}

func TestWithTheControllerStoppedKubectlDrainEvicts(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("web")), 1))
	before := s.State(s.PodOf("web"))
	s.Start(SubjectPod("bare"))
	StopController(t)

	assert.NotContains(t, s.StockDrain(Node1), "will retry")

	assert.NotEqual(t, before.Instance, s.State(&s.AwaitPods(1)[0]).Instance)
	assert.Empty(t, s.Migrations())
}

func TestWhatAnEvictionDoes(t *testing.T) {
	Long(t)
	t.Parallel()
	run := func(name string, test func(*Space)) {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(NewSpace(t)) })
	}
	stock := func(pod *corev1.Pod) *corev1.Pod { pod.Spec.RuntimeClassName = nil; return pod }
	labelled := func(pod *corev1.Pod, policy string) *corev1.Pod {
		pod.Labels[v1alpha1.LabelOnEviction] = policy
		return pod
	}

	run("nothing to a pod that has not opted in, or has opted out", func(s *Space) {
		for _, pod := range []*corev1.Pod{stock(SubjectPod("stock")), labelled(SubjectPod("out"), "evict")} {
			require.NoError(s, s.Evict(s.Start(pod).Name))
		}
		assert.Empty(s, s.Migrations())
	})
	run("moves a pod that opts in, and then waits out its cool-down", func(s *Space) {
		pod := s.Start(fromBothRuntimes(labelled(stock(SubjectPod("in")), "true")))
		before := s.State(pod)
		require.NoError(s, s.Evict(pod.Name, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}))
		require.Empty(s, s.Migrations())

		assert.True(s, apierrors.IsNotFound(keepEvicting(s, pod.Name)))
		require.Len(s, s.Migrations(), 1)
		s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseSucceeded)
		s.RequireSame(AddressOf(s.Pod(pod.Name), SubjectPort), before)
		assert.True(s, apierrors.IsConflict(s.Evict(pod.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pod.UID}})))

		assert.True(s, apierrors.IsTooManyRequests(s.Evict(pod.Name)), "this is a new eviction")
		Eventually(s.T, func() error {
			return Expect(slices.ContainsFunc(s.Migrations(), func(m Migration) bool { return m.Status.Reason == v1alpha1.ReasonCoolingDown }), "none cools down")
		})
	})
	run("restarts a bare pod that cannot move live", func(s *Space) {
		pod := s.Start(undumpable("bare"))
		before := s.State(pod)
		assert.NoError(s, client.IgnoreNotFound(keepEvicting(s, pod.Name)))
		m := s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseSucceeded)
		assert.Equal(s, v1alpha1.StrategyHandoff, m.Status.Strategy)
		assert.NotEqual(s, before.Instance, s.State(s.Pod(m.Status.TargetPod)).Instance)
	})
	run("moves a Job's pod of which one container has finished", func(s *Space) {
		template := SubjectPod("job")
		template.Spec.Containers = append(template.Spec.Containers, corev1.Container{Name: "done", Image: SubjectImage, Command: []string{"true"}})
		template.Spec.RestartPolicy = corev1.RestartPolicyNever
		s.Create(&batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: TemplateOf(template)}})
		var pod *corev1.Pod
		Eventually(s.T, func() error {
			pods := s.Pods()
			if len(pods) == 1 {
				pod = &pods[0]
			}
			return Expect(pod != nil && pod.Status.Phase == corev1.PodRunning && replacement.Finished(pod).Has("done"), "no container has finished")
		})
		before := s.State(pod)

		assert.True(s, apierrors.IsNotFound(keepEvicting(s, pod.Name)))

		m := s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseSucceeded)
		pod.Name = m.Status.TargetPod
		pod = Await(s, pod, "as finished as before", func(pod *corev1.Pod) bool { return replacement.Finished(pod).Has("done") })
		s.RequireSame(AddressOf(pod, SubjectPort), before)
	})
	run("never passes a pod that blocks", func(s *Space) {
		pod := s.Start(labelled(undumpable("blocker"), "Block"))
		before := s.State(pod)
		Eventually(s.T, func() error {
			err := s.Evict(pod.Name)
			require.True(s, apierrors.IsTooManyRequests(err), err)
			return Expect(strings.Contains(err.Error(), "asks to block") && strings.Contains(err.Error(), "userfaultfd"), "%v", err)
		})
		s.RequireRunsOn(pod, before)
	})
}

// It is not parallel, since the move would spend its time in the queue.
func TestAnEvictionGoesAheadUnderTheBudgetOnceTheMoveHasTakenTooLong(t *testing.T) {
	Long(t)
	withStore(t, "")
	s := NewSpace(t)
	template := pinned(SubjectPod("web"))
	template.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: " 3 "}
	s.Create(DeploymentOf(template, 1))
	pod := s.PodOf("web")
	budget(s, "web", 0, 1)
	Eventually(t, func() error {
		err := s.Evict(pod.Name)
		require.True(t, apierrors.IsTooManyRequests(err), err)
		return Expect(strings.Contains(err.Error(), "disruption budget"), "%v", err)
	})
	s.Kubectl("delete", "pdb", "web")
	require.NoError(t, keepEvicting(s, pod.Name))
	require.Len(t, s.Migrations(), 1)
	assert.Contains(t, s.FailedWith(&s.Migrations()[0], v1alpha1.ReasonTargetFull).Status.Message, v1alpha1.AnnotationEvictionTimeout)
}

func TestCheckNamesWhatStopsAnAutoscaler(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("kept")
	pod.Annotations = map[string]string{"karpenter.sh/do-not-disrupt": "true"}
	Mount(pod, "scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.Start(pod)
	s.Create(DeploymentOf(SubjectPod("web"), 1))
	web := s.PodOf("web")

	assert.NotContains(t, s.Kubectl("drover", "check", pod.Name), "autoscaler", "nobody asked, and the cluster has none")
	assert.NotContains(t, s.Kubectl("drover", "check", "--autoscalers", web.Name), "autoscaler")
	budget(s, "web", 0, 1)
	assert.Contains(t, s.Kubectl("drover", "check", "--autoscalers", web.Name), "PodDisruptionBudget web needs 1 healthy pods")
	output := s.Kubectl("drover", "check", "--autoscalers", pod.Name)
	for _, obstacle := range []string{"do-not-disrupt", "has no controller", "volume scratch", "safe-to-evict=true"} {
		assert.Contains(t, output, obstacle)
	}
}

func TestAnEvictionFitsInsideATerminationNotice(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("web")), 1))
	pod := s.PodOf("web")
	before := s.State(pod)
	taint(s, pod.Spec.NodeName, "cloud.google.com/impending-node-termination:NoSchedule")

	assert.True(t, apierrors.IsNotFound(keepEvicting(s, pod.Name)))

	require.Len(t, s.Migrations(), 1)
	m := s.AwaitPhase(&s.Migrations()[0], v1alpha1.PhaseSucceeded)
	assert.Less(t, m.Spec.Deadline.Sub(m.CreationTimestamp.Time), 30*time.Second)
	s.RequireSame(AddressOf(s.PodOf("web"), SubjectPort), before)
}

func TestATerminationNoticeEndsTheWaitAndIsNamed(t *testing.T) {
	Long(t)
	withStore(t, "")
	const notice = "cloud.google.com/impending-node-termination"
	s := NewSpace(t)
	s.Create(DeploymentOf(pinned(SubjectPod("web")), 1))
	pod := s.PodOf("web")
	taint(s, pod.Spec.NodeName, notice+":NoSchedule")

	require.NoError(t, keepEvicting(s, pod.Name))

	assert.Contains(t, s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseFailed).Status.Message, notice)
}

func taint(s *Space, node, taint string) {
	s.Helper()
	s.Kubectl("taint", "node", node, taint)
	s.Cleanup(func() { assert.NoError(s, Lab.Kubectl(context.Background(), "taint", "node", node, taint+"-").Run()) })
}
