package test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

type nodeDrain = v1alpha1.NodeDrain

// newDrainSpace is for a test that drains node1. It ends with no NodeDrain and no cordon.
func newDrainSpace(t *testing.T) *space {
	s := newSpace(t)
	t.Cleanup(func() {
		ctx := context.Background()
		if t.Failed() {
			output, _ := lab.Kubectl(ctx, "get", "nodedrains", "-o", "yaml").CombinedOutput()
			t.Logf("%s", output)
		}
		assert.NoError(t, lab.Kubectl(ctx, "delete", "nodedrains", "--all").Run())
		assert.NoError(t, lab.Kubectl(ctx, "uncordon", node1.Name).Run())
		awaitController(t)
	})
	return s
}

func (s *space) beginDrain(spec v1alpha1.NodeDrainSpec) *nodeDrain {
	spec.NodeName = node1.Name
	drain := &nodeDrain{ObjectMeta: metav1.ObjectMeta{GenerateName: "drain-"}, Spec: spec}
	require.NoError(s, api.Create(s.Context(), drain))
	return drain
}

func (s *space) awaitDrain(drain *nodeDrain, reason v1alpha1.DrainReason) *nodeDrain {
	s.Helper()
	drain = await(s, drain, "over", func(d *nodeDrain) bool { return d.Status.Phase.Final() })
	require.Equal(s, reason, drain.Status.Reason, drain.Status.Message)
	return drain
}

// outcomes holds those of the test's own pods, by name.
func (s *space) outcomes(drain *nodeDrain) map[string]v1alpha1.Outcome {
	outcomes := map[string]v1alpha1.Outcome{}
	for _, pod := range drain.Status.Pods {
		if pod.Namespace == s.namespace {
			outcomes[pod.Name] = pod.Outcome
		}
	}
	return outcomes
}

func (s *space) awaitNode1(what string, cordoned bool, drained corev1.ConditionStatus) *corev1.Node {
	s.Helper()
	return await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node1.Name}}, what, func(node *corev1.Node) bool {
		var status corev1.ConditionStatus
		for _, condition := range node.Status.Conditions {
			if condition.Type == v1alpha1.ConditionDrained {
				status = condition.Status
			}
		}
		return node.Spec.Unschedulable == cordoned && status == drained
	})
}

func onlyApp(app string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}
}

func TestDrainCommandEmptiesANode(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	volume, disk := s.claim("data", corev1.ReadWriteOnce)
	db := s.startSet(withLog(subjectPod("db"), volume))
	urgent := preferring(node1, subjectPod("urgent"))
	urgent.Spec.PriorityClassName = "system-node-critical"
	s.create(deploymentOf(urgent, 1))
	s.create(deploymentOf(preferring(node1, undumpable("odd")), 1))
	slow := preferring(node1, subjectPod("slow"))
	slow.Labels[v1alpha1.LabelOnEviction], slow.Spec.TerminationGracePeriodSeconds = "evict", new(int64(7200))
	slow.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: script("until [ -e /done ]; do sleep 0.1; done")}}
	s.create(deploymentOf(slow, 1))
	daemon := subjectPod("daemon")
	daemon.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	s.create(&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: "daemon"}, Spec: appsv1.DaemonSetSpec{Selector: onlyApp("daemon"), Template: templateOf(daemon)}})
	want := map[string]v1alpha1.Outcome{}
	for app, outcome := range map[string]v1alpha1.Outcome{"db": "Moved", "urgent": "Moved", "odd": "HandedOff", "slow": "Evicted", "daemon": "Skipped"} {
		want[s.podOf(app).Name] = outcome
	}
	before, slow := s.state(db), s.podOf("slow")

	plan := s.kubectl("drover", "drain", node1.Name, "--dry-run")
	for name, outcome := range want {
		assert.Regexp(t, fmt.Sprintf(`%s +%s `, name, outcome), plan)
	}
	s.awaitNode1("untouched", false, "")
	assert.Equal(t, db.UID, s.pod(db.Name).UID)

	migrations, output := record[*migration](s, &v1alpha1.PodMigrationList{}), make(chan string, 1)
	go func() {
		text, err := s.try("drover", "drain", "node/"+node1.Name, "--concurrency=1", "--reason=new kernel")
		output <- fmt.Sprint(text, "\n", err)
	}()
	var drains v1alpha1.NodeDrainList
	eventually(t, func() error {
		require.NoError(t, api.List(t.Context(), &drains))
		return expect(len(drains.Items) == 1 && drains.Items[0].Status.Remaining == 1, "more than the slow pod remains")
	})
	s.awaitNode1("cordoned, and not drained while a pod ends", true, corev1.ConditionFalse)
	_, _ = s.try("exec", slow.Name, "--", "touch", "/done") // The exec may die with the container.

	drain := s.awaitDrain(&drains.Items[0], "")
	assert.Equal(t, want, s.outcomes(drain))
	assert.Contains(t, disk.events(), "detach "+node1.Name)
	assert.Regexp(t, `db-0 +Moved +node\d +\d+ ms(?s:.*)<nil>$`, <-output)
	assert.Contains(t, fmt.Sprint(s.awaitNode1("drained", true, corev1.ConditionTrue).Status.Conditions), "new kernel")
	s.requireSame(addressOf(s.pod(db.Name), subjectPort), before)
	real := slices.DeleteFunc(migrations(), func(m *migration) bool { return m.Spec.DryRun })
	assert.Contains(t, real[0].Spec.PodName, "urgent")
	copying := map[string]bool{}
	for _, m := range real {
		if delete(copying, m.Name); m.Moving() && !m.Status.Retiring() {
			copying[m.Name] = true
		}
		require.LessOrEqual(t, len(copying), 1)
	}

	s.kubectl("delete", "nodedrain", drain.Name)
	s.awaitNode1("back in service", false, "")
}

func TestADrainLosesNoBarePodSilently(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	pod := s.start(undumpable("bare"))
	spec := v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare"), Fallback: v1alpha1.FallbackEvict}

	drain := s.awaitDrain(s.beginDrain(spec), v1alpha1.DrainPodsRemain)
	assert.Equal(t, v1alpha1.OutcomeBlocked, s.outcomes(drain)[pod.Name])
	assert.Regexp(t, "spec.force.*userfaultfd", drain.Status.Pods[0].Message)
	assert.Equal(t, pod.UID, s.pod(pod.Name).UID)

	spec.Force = true
	drain = s.awaitDrain(s.beginDrain(spec), "")
	assert.Equal(t, v1alpha1.OutcomeLost, s.outcomes(drain)[pod.Name])
	assert.Contains(t, s.kubectl("get", "events"), "PodLost")
	s.awaitNode1("not drained by a part", true, "")
}

func TestADrainWithADeadlineMovesWhatFitsAndEvictsTheRest(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	stuck := subjectPod("stuck")
	stuck.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	stuck.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 30}}}
	s.create(deploymentOf(stuck, 1))
	s.create(deploymentOf(preferring(node1, subjectPod("web")), 1))
	web, stuck := s.podOf("web"), s.podOf("stuck")

	drain := s.awaitDrain(s.beginDrain(v1alpha1.NodeDrainSpec{Deadline: new(metav1.NewTime(time.Now().Add(40 * time.Second)))}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{web.Name: "Moved", stuck.Name: "Evicted"}, s.outcomes(drain))
}

func TestADrainWaitsForABudgetUntilItsWindowCloses(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	template := preferring(node1, subjectPod("web"))
	template.Labels[v1alpha1.LabelOnEviction] = "evict"
	s.create(deploymentOf(template, 1))
	web := s.podOf("web")
	s.budget("web", 0, 1)
	elsewhere := subjectPod("elsewhere")
	elsewhere.Spec.NodeName = node2.Name
	elsewhere = s.start(elsewhere)

	later := s.beginDrain(v1alpha1.NodeDrainSpec{StartTime: new(metav1.NewTime(time.Now().Add(30 * time.Minute)))})
	await(s, later, "pending", func(d *nodeDrain) bool { return d.Status.Phase == v1alpha1.PhasePending })
	s.awaitNode1("not cordoned yet", false, "")
	assert.Contains(t, s.requireRefused(elsewhere, live(elsewhere, node1.Name), v1alpha1.ReasonTargetUnschedulable).Status.Message, later.Name)
	_, moved := s.succeeded(s.begin(handoff(elsewhere)), v1alpha1.StrategyHandoff)
	assert.Equal(t, node3.Name, moved.Spec.NodeName)

	start := metav1.NewTime(time.Now().Add(2 * time.Second).Truncate(time.Second))
	drain := s.awaitDrain(s.beginDrain(v1alpha1.NodeDrainSpec{PodSelector: onlyApp("web"), StartTime: &start, WindowSeconds: 5}), v1alpha1.DrainWindowClosed)
	assert.False(t, drain.Status.StartTime.Before(&start))
	assert.Equal(t, v1alpha1.OutcomeBlocked, s.outcomes(drain)[web.Name])
	assert.Contains(t, drain.Status.Pods[0].Message, "disruption budget web")
}

func TestADrainClearsOnlyTheUsersOfADevice(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	const device = "test.drover.dev/device"
	offer := func(count string) {
		assert.NoError(t, lab.Kubectl(context.Background(), "patch", "node", node1.Name, "--subresource=status", "-p",
			fmt.Sprintf(`{"status":{"capacity":{%q:%s},"allocatable":{%[1]q:%[2]s}}}`, device, count)).Run())
	}
	offer(`"1"`)
	t.Cleanup(func() { offer("null") })
	user := subjectPod("user")
	user.Spec.Containers[0].Resources.Limits = corev1.ResourceList{device: resource.MustParse("1")}
	s.create(deploymentOf(user, 1))
	user, other := s.podOf("user"), s.start(subjectPod("other"))

	drain := s.awaitDrain(s.beginDrain(v1alpha1.NodeDrainSpec{ResourceName: device, Fallback: v1alpha1.FallbackEvict}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{user.Name: "Evicted"}, s.outcomes(drain))
	assert.Equal(t, v1alpha1.ReasonDevice, drain.Status.Pods[0].Reason)
	assert.Equal(t, other.UID, s.pod(other.Name).UID)
}

func TestADrainUndoesOnlyItsOwnCordon(t *testing.T) {
	s := newDrainSpace(t)
	nothing := v1alpha1.NodeDrainSpec{PodSelector: onlyApp("nothing")}
	remove := func(drain *nodeDrain) { s.kubectl("delete", "nodedrain", drain.Name) }

	first, second := s.awaitDrain(s.beginDrain(nothing), ""), s.awaitDrain(s.beginDrain(nothing), "")
	remove(first)
	s.awaitNode1("held by the second", true, "")
	remove(second)
	s.awaitNode1("let go", false, "")

	s.kubectl("cordon", node1.Name)
	remove(s.awaitDrain(s.beginDrain(nothing), ""))
	s.awaitNode1("as its operator left it", true, "")
	s.kubectl("uncordon", node1.Name)

	nothing.TTLSecondsAfterFinished = new(int32(1))
	expiring := s.beginDrain(nothing)
	eventually(t, func() error {
		return expect(apierrors.IsNotFound(api.Get(t.Context(), client.ObjectKeyFromObject(expiring), &nodeDrain{})), "it has not expired")
	})
	s.awaitNode1("cordoned after its history has gone", true, "")

	output, err := s.try("drover", "drain", "no-such-node")
	assert.Error(t, err)
	assert.Contains(t, output, "NodeNotFound")
}

func TestDeletingADrainCancelsItsMoves(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	pod := subjectPod("pinned")
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	pod = s.start(pod)
	before := s.state(pod)
	drain := s.beginDrain(v1alpha1.NodeDrainSpec{PodSelector: onlyApp("pinned")})
	eventually(t, func() error { return expect(len(s.pods()) == 2, "no replacement waits") })

	s.kubectl("delete", "nodedrain", drain.Name)

	s.awaitNode1("back in service", false, "")
	eventually(t, func() error { return expect(len(s.migrations()) == 0 && len(s.pods()) == 1, "the move goes on") })
	s.requireRunsOn(pod, before)
}
