package test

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
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/subject/report"
)

func (s *space) evict(name string, options ...metav1.DeleteOptions) error {
	object := metav1.ObjectMeta{Namespace: s.namespace, Name: name}
	eviction := &policyv1.Eviction{ObjectMeta: object}
	if len(options) > 0 {
		eviction.DeleteOptions = &options[0]
	}
	return api.SubResource("eviction").Create(s.Context(), &corev1.Pod{ObjectMeta: object}, eviction)
}

// keepEvicting retries as an evicter does, and returns the first answer that is not 429.
func (s *space) keepEvicting(name string) (err error) {
	s.Helper()
	eventually(s.T, func() error {
		err = s.evict(name)
		return expect(!apierrors.IsTooManyRequests(err), "%v", err)
	})
	return err
}

func (s *space) migrations() []migration {
	s.Helper()
	var list v1alpha1.PodMigrationList
	require.NoError(s, api.List(s.Context(), &list, client.InNamespace(s.namespace)))
	return list.Items
}

// podOf waits until exactly one pod has that app label, and is ready.
func (s *space) podOf(app string) (pod *corev1.Pod) {
	s.Helper()
	eventually(s.T, func() error {
		pods := slices.DeleteFunc(s.pods(), func(pod corev1.Pod) bool { return pod.Labels["app"] != app })
		if len(pods) == 1 {
			pod = &pods[0]
		}
		return expect(len(pods) == 1 && ready(pod), "%s has %d pods, not one that is ready", app, len(pods))
	})
	return pod
}

// stockDrain runs kubectl drain as people do.
func (s *space) stockDrain(node *cluster.Machine, flags ...string) string {
	s.Helper()
	s.Cleanup(func() { assert.NoError(s, lab.Kubectl(context.Background(), "uncordon", node.Name).Run()) })
	return s.kubectl(append([]string{"drain", node.Name, "--force", "--delete-emptydir-data", "--ignore-daemonsets", "--timeout=" + (2 * patience).String()}, flags...)...)
}

// undumpable returns a pod that preflight refuses.
func undumpable(name string) *corev1.Pod { return subjectPod(name, "--hold=userfaultfd") }

func TestKubectlDrainMovesEveryKindOfWorkload(t *testing.T) {
	s := newSpace(t)
	// The webhook must outlast the drain of its own node.
	node, err := lab.Node(controllerPods(t)[0].Spec.NodeName)
	require.NoError(t, err)
	here := func(pod *corev1.Pod) *corev1.Pod { pod.Spec.NodeName = node.Name; return preferring(node, pod) }
	volume, _ := s.claim("data", corev1.ReadWriteOnce)
	s.create(deploymentOf(here(subjectPod("web")), 1))
	s.create(deploymentOf(here(undumpable("odd")), 1))
	s.create(statefulSetOf(here(withLog(subjectPod("db"), volume))))
	job := s.startJob(here(subjectPod("job")))
	keeper := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "keeper"}}
	s.create(keeper)
	bare := here(subjectPod("notebook"))
	bare.Annotations = map[string]string{"made-by": "someone"}
	bare.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: keeper.Name, UID: keeper.UID}}
	mount(bare, "scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.create(bare)
	before, old := map[string]report.State{}, map[string]*corev1.Pod{}
	for _, app := range []string{"web", "db", "job", "notebook", "odd"} {
		old[app] = s.podOf(app)
		require.Equal(t, node.Name, old[app].Spec.NodeName, app)
		before[app] = s.state(old[app])
	}
	conn, service := s.dialSubject(old["db"]), s.expose("web")

	s.stockDrain(node, "--dry-run=server")
	require.Empty(t, s.migrations(), "a dry run starts nothing")
	asked := s.keepAsking(http.MethodGet, service, "/hit/client")
	s.stockDrain(node)

	answers, errs := asked()
	assert.Empty(t, errs)
	assert.Equal(t, []string{before["web"].Instance}, slices.Compact(answers))
	moves := s.migrations()
	require.Len(t, moves, len(old), "each pod moves once")
	for app, was := range old {
		m := s.awaitPhase(&moves[slices.IndexFunc(moves, func(m migration) bool { return m.Spec.PodName == was.Name })], v1alpha1.PhaseSucceeded)
		t.Logf("%s: %s, frozen for %d ms", app, m.Status.Strategy, m.Status.FrozenMilliseconds)
		pod := s.podOf(app)
		assert.Equal(t, m.Status.TargetPodUID, pod.UID, app)
		assert.NotEqual(t, node.Name, pod.Spec.NodeName, app)
		assert.Equal(t, was.Labels, pod.Labels, app)
		assert.Equal(t, was.OwnerReferences, pod.OwnerReferences, app)
		assert.Equal(t, app == "db" || app == "notebook", pod.Name == was.Name, app)
		if app == "odd" {
			assert.Equal(t, []string{"Handoff", "UnsupportedFile"}, []string{string(m.Status.Strategy), string(m.Status.Reason)})
			continue
		}
		s.requireSame(addressOf(pod, subjectPort), before[app])
		assert.Positive(t, m.Status.FrozenMilliseconds, app)
		s.requireNothingLeft(m)
	}
	assert.Equal(t, "someone", s.pod(bare.Name).Annotations["made-by"])
	assert.Equal(t, before["db"].Instance, s.askOver(conn))
	s.requireWholeLog(s.podOf("db"))
	s.finishJob(job, s.podOf("job"))
	awaitController(t)
}

func TestWithTheControllerStoppedKubectlDrainEvicts(t *testing.T) {
	long(t)
	s := newSpace(t)
	s.create(deploymentOf(preferring(node1, subjectPod("web")), 1))
	before := s.state(s.podOf("web"))
	s.start(subjectPod("bare"))
	stopController(t)

	assert.NotContains(t, s.stockDrain(node1), "will retry")

	assert.NotEqual(t, before.Instance, s.state(&s.awaitPods(1)[0]).Instance)
	assert.Empty(t, s.migrations())
}

func TestWhatAnEvictionDoes(t *testing.T) {
	long(t)
	t.Parallel()
	run := func(name string, test func(*space)) {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(newSpace(t)) })
	}
	stock := func(pod *corev1.Pod) *corev1.Pod { pod.Spec.RuntimeClassName = nil; return pod }
	labelled := func(pod *corev1.Pod, policy string) *corev1.Pod {
		pod.Labels[v1alpha1.LabelOnEviction] = policy
		return pod
	}

	run("nothing to a pod that has not opted in, or has opted out", func(s *space) {
		for _, pod := range []*corev1.Pod{stock(subjectPod("stock")), labelled(subjectPod("out"), "evict")} {
			require.NoError(s, s.evict(s.start(pod).Name))
		}
		assert.Empty(s, s.migrations())
	})
	run("moves a pod that opts in, and then waits out its cool-down", func(s *space) {
		pod := s.start(onBothEngines(labelled(stock(subjectPod("in")), "true")))
		before := s.state(pod)
		require.NoError(s, s.evict(pod.Name, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}))
		require.Empty(s, s.migrations())

		assert.True(s, apierrors.IsNotFound(s.keepEvicting(pod.Name)))
		require.Len(s, s.migrations(), 1)
		s.requireSame(addressOf(s.pod(pod.Name), subjectPort), before)
		assert.True(s, apierrors.IsConflict(s.evict(pod.Name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pod.UID}})))

		assert.True(s, apierrors.IsTooManyRequests(s.evict(pod.Name)), "this is a new eviction")
		eventually(s.T, func() error {
			return expect(slices.ContainsFunc(s.migrations(), func(m migration) bool { return m.Status.Reason == v1alpha1.ReasonCoolingDown }), "none cools down")
		})
	})
	run("restarts a bare pod that cannot move live", func(s *space) {
		pod := s.start(undumpable("bare"))
		before := s.state(pod)
		assert.NoError(s, client.IgnoreNotFound(s.keepEvicting(pod.Name)))
		m := s.awaitPhase(s.migrationOf(pod), v1alpha1.PhaseSucceeded)
		assert.Equal(s, v1alpha1.StrategyHandoff, m.Status.Strategy)
		assert.NotEqual(s, before.Instance, s.state(s.pod(m.Status.TargetPod)).Instance)
	})
	run("moves a Job's pod of which one container has finished", func(s *space) {
		template := subjectPod("job")
		template.Spec.Containers = append(template.Spec.Containers, corev1.Container{Name: "done", Image: subjectImage, Command: []string{"true"}})
		template.Spec.RestartPolicy = corev1.RestartPolicyNever
		s.create(&batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "job"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: templateOf(template)}})
		var pod *corev1.Pod
		eventually(s.T, func() error {
			pods := s.pods()
			if len(pods) == 1 {
				pod = &pods[0]
			}
			return expect(pod != nil && pod.Status.Phase == corev1.PodRunning && replacement.Finished(pod).Has("done"), "no container has finished")
		})
		before := s.state(pod)

		assert.True(s, apierrors.IsNotFound(s.keepEvicting(pod.Name)))

		m := s.awaitPhase(s.migrationOf(pod), v1alpha1.PhaseSucceeded)
		pod.Name = m.Status.TargetPod
		pod = await(s, pod, "as finished as before", func(pod *corev1.Pod) bool { return replacement.Finished(pod).Has("done") })
		s.requireSame(addressOf(pod, subjectPort), before)
	})
	run("never passes a pod that blocks", func(s *space) {
		pod := s.start(labelled(undumpable("blocker"), "Block"))
		before := s.state(pod)
		eventually(s.T, func() error {
			err := s.evict(pod.Name)
			require.True(s, apierrors.IsTooManyRequests(err), err)
			return expect(strings.Contains(err.Error(), "asks to block") && strings.Contains(err.Error(), "userfaultfd"), "%v", err)
		})
		s.requireRunsOn(pod, before)
	})
}

// It is not parallel, since the move would spend its time in the queue.
func TestAnEvictionGoesAheadUnderTheBudgetOnceTheMoveHasTakenTooLong(t *testing.T) {
	long(t)
	s := newSpace(t)
	template := pinned(subjectPod("web"))
	template.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: " 3 "}
	s.create(deploymentOf(template, 1))
	pod := s.podOf("web")
	s.budget("web", 0, 1)
	eventually(t, func() error {
		err := s.evict(pod.Name)
		require.True(t, apierrors.IsTooManyRequests(err), err)
		return expect(strings.Contains(err.Error(), "disruption budget"), "%v", err)
	})
	s.kubectl("delete", "pdb", "web")
	require.NoError(t, s.keepEvicting(pod.Name))
	require.Len(t, s.migrations(), 1)
	assert.Contains(t, s.failed(&s.migrations()[0], v1alpha1.ReasonTargetFull).Status.Message, v1alpha1.AnnotationEvictionTimeout)
}

func TestCheckNamesWhatStopsAnAutoscaler(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := subjectPod("kept")
	pod.Annotations = map[string]string{"karpenter.sh/do-not-disrupt": "true"}
	mount(pod, "scratch", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.start(pod)
	s.create(deploymentOf(subjectPod("web"), 1))
	web := s.podOf("web")

	assert.NotContains(t, s.kubectl("drover", "check", web.Name), "autoscaler")
	s.budget("web", 0, 1)
	assert.Contains(t, s.kubectl("drover", "check", web.Name), "PodDisruptionBudget web needs 1 healthy pods")
	output := s.kubectl("drover", "check", pod.Name)
	for _, obstacle := range []string{"do-not-disrupt", "has no controller", "volume scratch", "safe-to-evict=true"} {
		assert.Contains(t, output, obstacle)
	}
}

func TestAnEvictionFitsInsideATerminationNotice(t *testing.T) {
	long(t)
	s := newSpace(t)
	s.create(deploymentOf(preferring(node1, subjectPod("web")), 1))
	pod := s.podOf("web")
	before := s.state(pod)
	s.taint(pod.Spec.NodeName, "cloud.google.com/impending-node-termination:NoSchedule")

	assert.True(t, apierrors.IsNotFound(s.keepEvicting(pod.Name)))

	require.Len(t, s.migrations(), 1)
	m := s.awaitPhase(&s.migrations()[0], v1alpha1.PhaseSucceeded)
	assert.Less(t, m.Spec.Deadline.Sub(m.CreationTimestamp.Time), 30*time.Second)
	s.requireSame(addressOf(s.podOf("web"), subjectPort), before)
}

func TestATerminationNoticeEndsTheWaitAndIsNamed(t *testing.T) {
	long(t)
	const taint = "cloud.google.com/impending-node-termination"
	s := newSpace(t)
	s.create(deploymentOf(pinned(subjectPod("web")), 1))
	pod := s.podOf("web")
	s.taint(pod.Spec.NodeName, taint+":NoSchedule")

	require.NoError(t, s.keepEvicting(pod.Name))

	assert.Contains(t, s.awaitPhase(s.migrationOf(pod), v1alpha1.PhaseFailed).Status.Message, taint)
}

func (s *space) taint(node, taint string) {
	s.Helper()
	s.kubectl("taint", "node", node, taint)
	s.Cleanup(func() { assert.NoError(s, lab.Kubectl(context.Background(), "taint", "node", node, taint+"-").Run()) })
}
