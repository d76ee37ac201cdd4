package e2e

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
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

type nodeDrain = v1alpha1.NodeDrain

// newDrainSpace is for a test that drains. It ends with no NodeDrain and no cordon.
func newDrainSpace(t *testing.T) *Space {
	s := NewSpace(t)
	t.Cleanup(func() {
		ctx := context.Background()
		if t.Failed() {
			output, _ := Lab.Kubectl(ctx, "get", "nodedrains", "-o", "yaml").CombinedOutput()
			t.Logf("%s", output)
		}
		assert.NoError(t, Lab.Kubectl(ctx, "delete", "nodedrains", "--all").Run())
		assert.NoError(t, Lab.Kubectl(ctx, "uncordon", Node1.Name, Node2.Name, Node3.Name).Run())
		AwaitController(t)
	})
	return s
}

func beginDrain(s *Space, spec v1alpha1.NodeDrainSpec) *nodeDrain {
	spec.NodeName = Node1.Name
	drain := &nodeDrain{ObjectMeta: metav1.ObjectMeta{GenerateName: "drain-"}, Spec: spec}
	require.NoError(s, API.Create(s.Context(), drain))
	return drain
}

func awaitDrain(s *Space, drain *nodeDrain, reason v1alpha1.DrainReason) *nodeDrain {
	s.Helper()
	drain = Await(s, drain, "over", func(d *nodeDrain) bool { return d.Status.Phase.Final() })
	require.Equal(s, reason, drain.Status.Reason, drain.Status.Message)
	return drain
}

// outcomes holds those of the test's own pods, by name.
func outcomes(s *Space, drain *nodeDrain) map[string]v1alpha1.Outcome {
	outcomes := map[string]v1alpha1.Outcome{}
	for _, pod := range drain.Status.Pods {
		if pod.Namespace == s.Namespace {
			outcomes[pod.Name] = pod.Outcome
		}
	}
	return outcomes
}

func awaitNode1(s *Space, what string, cordoned bool, drained corev1.ConditionStatus) *corev1.Node {
	s.Helper()
	return Await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: Node1.Name}}, what, func(node *corev1.Node) bool {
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
	Long(t)
	s := newDrainSpace(t)
	volume, disk := s.Claim("data", corev1.ReadWriteOnce)
	db := s.StartSet(WithLog(SubjectPod("db"), volume))
	urgent := Preferring(Node1, SubjectPod("urgent"))
	urgent.Spec.PriorityClassName = "system-node-critical"
	s.Create(DeploymentOf(urgent, 1))
	s.Create(DeploymentOf(Preferring(Node1, undumpable("odd")), 1))
	slow := Preferring(Node1, SubjectPod("slow"))
	slow.Labels[v1alpha1.LabelOnEviction], slow.Spec.TerminationGracePeriodSeconds = "evict", new(int64(7200))
	slow.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Exec: Script("until [ -e /done ]; do sleep 0.1; done")}}
	s.Create(DeploymentOf(slow, 1))
	daemon := SubjectPod("daemon")
	daemon.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	s.Create(&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: "daemon"}, Spec: appsv1.DaemonSetSpec{Selector: onlyApp("daemon"), Template: TemplateOf(daemon)}})
	want := map[string]v1alpha1.Outcome{}
	for app, outcome := range map[string]v1alpha1.Outcome{"db": "Moved", "urgent": "Moved", "odd": "HandedOff", "slow": "Evicted", "daemon": "Skipped"} {
		want[s.PodOf(app).Name] = outcome
	}
	before, slow := s.State(db), s.PodOf("slow")

	plan := s.Kubectl("drover", "drain", Node1.Name, "--dry-run")
	for name, outcome := range want {
		assert.Regexp(t, fmt.Sprintf(`%s +%s `, name, outcome), plan)
	}
	awaitNode1(s, "untouched", false, "")
	assert.Equal(t, db.UID, s.Pod(db.Name).UID)

	migrations, output := record[*Migration](s, &v1alpha1.PodMigrationList{}), make(chan string, 1)
	go func() {
		text, err := s.Try("drover", "drain", "node/"+Node1.Name, "--concurrency=1", "--reason=new kernel")
		output <- fmt.Sprint(text, "\n", err)
	}()
	var drains v1alpha1.NodeDrainList
	Eventually(t, func() error {
		require.NoError(t, API.List(t.Context(), &drains))
		return Expect(len(drains.Items) == 1 && drains.Items[0].Status.Remaining == 1, "more than the slow pod remains")
	})
	awaitNode1(s, "cordoned, and not drained while a pod ends", true, corev1.ConditionFalse)
	_, _ = s.Try("exec", slow.Name, "--", "touch", "/done") // The exec may die with the container.

	drain := awaitDrain(s, &drains.Items[0], "")
	assert.Equal(t, want, outcomes(s, drain))
	s.Kubectl("exec", s.PodOf("slow").Name, "--", "touch", "/done") // Or its successor would outlast the test by two hours.
	assert.Contains(t, disk.Events(), "detach "+Node1.Name)
	assert.Regexp(t, `db-0 +Moved +node\d +\d+ ms(?s:.*)<nil>$`, <-output)
	assert.Contains(t, fmt.Sprint(awaitNode1(s, "drained", true, corev1.ConditionTrue).Status.Conditions), "new kernel")
	s.RequireSame(AddressOf(s.Pod(db.Name), SubjectPort), before)
	real := slices.DeleteFunc(migrations(), func(m *Migration) bool { return m.Spec.DryRun })
	assert.Contains(t, real[0].Spec.PodName, "urgent")
	copying := map[string]bool{}
	for _, m := range real {
		if delete(copying, m.Name); m.Moving() && !m.Status.Retiring() {
			copying[m.Name] = true
		}
		require.LessOrEqual(t, len(copying), 1)
	}

	s.Kubectl("delete", "nodedrain", drain.Name)
	awaitNode1(s, "back in service", false, "")
}

func TestADrainLosesNoBarePodSilently(t *testing.T) {
	s := newDrainSpace(t)
	pod := s.Start(undumpable("bare"))
	spec := v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare"), Fallback: v1alpha1.FallbackEvict}

	drain := awaitDrain(s, beginDrain(s, spec), v1alpha1.DrainPodsRemain)
	assert.Equal(t, v1alpha1.OutcomeBlocked, outcomes(s, drain)[pod.Name])
	assert.Regexp(t, "spec.force.*userfaultfd", drain.Status.Pods[0].Message)
	assert.Equal(t, pod.UID, s.Pod(pod.Name).UID)

	spec.Force = true
	drain = awaitDrain(s, beginDrain(s, spec), "")
	assert.Equal(t, v1alpha1.OutcomeLost, outcomes(s, drain)[pod.Name])
	assert.Contains(t, s.Kubectl("get", "events"), "PodLost")
	awaitNode1(s, "not drained by a part", true, "")
}

func TestADrainWithADeadlineMovesWhatFitsAndEvictsTheRest(t *testing.T) {
	Long(t)
	withStore(t, "")
	s := newDrainSpace(t)
	stuck := SubjectPod("stuck")
	stuck.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	stuck.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 30}}}
	s.Create(DeploymentOf(stuck, 1))
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("web")), 1))
	web, stuck := s.PodOf("web"), s.PodOf("stuck")

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{Deadline: new(metav1.NewTime(time.Now().Add(40 * time.Second)))}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{web.Name: "Moved", stuck.Name: "Evicted"}, outcomes(s, drain))
}

func TestADrainWaitsForABudgetUntilItsWindowCloses(t *testing.T) {
	s := newDrainSpace(t)
	template := Preferring(Node1, SubjectPod("web"))
	template.Labels[v1alpha1.LabelOnEviction] = "evict"
	s.Create(DeploymentOf(template, 1))
	web := s.PodOf("web")
	budget(s, "web", 0, 1)
	elsewhere := SubjectPod("elsewhere")
	elsewhere.Spec.NodeName = Node2.Name
	elsewhere = s.Start(elsewhere)

	later := beginDrain(s, v1alpha1.NodeDrainSpec{StartTime: new(metav1.NewTime(time.Now().Add(30 * time.Minute)))})
	Await(s, later, "pending", func(d *nodeDrain) bool { return d.Status.Phase == v1alpha1.PhasePending })
	awaitNode1(s, "not cordoned yet", false, "")
	assert.Contains(t, requireRefused(s, elsewhere, Live(elsewhere, Node1.Name), v1alpha1.ReasonTargetUnschedulable).Status.Message, later.Name)
	_, moved := s.Succeeded(s.Begin(handoff(elsewhere)), v1alpha1.StrategyHandoff)
	assert.Equal(t, Node3.Name, moved.Spec.NodeName)

	start := metav1.NewTime(time.Now().Add(2 * time.Second).Truncate(time.Second))
	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{PodSelector: onlyApp("web"), StartTime: &start, WindowSeconds: 5}), v1alpha1.DrainWindowClosed)
	assert.False(t, drain.Status.StartTime.Before(&start))
	assert.Equal(t, v1alpha1.OutcomeBlocked, outcomes(s, drain)[web.Name])
	assert.Contains(t, drain.Status.Pods[0].Message, "disruption budget web")
}

func TestADrainClearsOnlyTheUsersOfADevice(t *testing.T) {
	s := newDrainSpace(t)
	const device = "test.drover.dev/device"
	offer := func(count string) {
		assert.NoError(t, Lab.Kubectl(context.Background(), "patch", "node", Node1.Name, "--subresource=status", "-p",
			fmt.Sprintf(`{"status":{"capacity":{%q:%s},"allocatable":{%[1]q:%[2]s}}}`, device, count)).Run())
	}
	offer(`"1"`)
	t.Cleanup(func() { offer("null") })
	user := SubjectPod("user")
	user.Spec.Containers[0].Resources.Limits = corev1.ResourceList{device: resource.MustParse("1")}
	s.Create(DeploymentOf(user, 1))
	user, other := s.PodOf("user"), s.Start(SubjectPod("other"))

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{ResourceName: device, Fallback: v1alpha1.FallbackEvict}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{user.Name: "Evicted"}, outcomes(s, drain))
	assert.Equal(t, v1alpha1.ReasonDevice, drain.Status.Pods[0].Reason)
	assert.Equal(t, other.UID, s.Pod(other.Name).UID)
}

// The lab has no DRA driver, so the pods that claim a device never start.
func TestADrainOfADeviceClassTakesOnlyItsPods(t *testing.T) {
	s := newDrainSpace(t)
	for _, name := range []string{"gpu", "nic"} {
		claim := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
		claim.Spec.Devices.Requests = []resourcev1.DeviceRequest{{Name: "one", Exactly: &resourcev1.ExactDeviceRequest{DeviceClassName: name + ".test.drover.dev"}}}
		s.Create(claim)
		pod := SubjectPod(name)
		pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "device", ResourceClaimName: &claim.Name}}
		pod.Spec.TerminationGracePeriodSeconds = new(int64(0))
		s.Create(pod)
	}

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{ResourceName: "gpu.test.drover.dev", Force: true}), "")

	assert.Equal(t, map[string]v1alpha1.Outcome{"gpu": v1alpha1.OutcomeLost}, outcomes(s, drain))
	assert.Equal(t, "pod/nic", s.Kubectl("get", "pods", "-o", "name"))
}

func TestADrainUndoesOnlyItsOwnCordon(t *testing.T) {
	s := newDrainSpace(t)
	nothing := v1alpha1.NodeDrainSpec{PodSelector: onlyApp("nothing")}
	remove := func(drain *nodeDrain) { s.Kubectl("delete", "nodedrain", drain.Name) }

	first, second := awaitDrain(s, beginDrain(s, nothing), ""), awaitDrain(s, beginDrain(s, nothing), "")
	remove(first)
	awaitNode1(s, "held by the second", true, "")
	remove(second)
	awaitNode1(s, "let go", false, "")

	s.Kubectl("cordon", Node1.Name)
	remove(awaitDrain(s, beginDrain(s, nothing), ""))
	awaitNode1(s, "as its operator left it", true, "")
	s.Kubectl("uncordon", Node1.Name)

	nothing.TTLSecondsAfterFinished = new(int32(1))
	expiring := beginDrain(s, nothing)
	Eventually(t, func() error {
		return Expect(apierrors.IsNotFound(API.Get(t.Context(), client.ObjectKeyFromObject(expiring), &nodeDrain{})), "it has not expired")
	})
	awaitNode1(s, "cordoned after its history has gone", true, "")

	output, err := s.Try("drover", "drain", "no-such-node")
	assert.Error(t, err)
	assert.Contains(t, output, `"no-such-node" not found`)
}

func TestDeletingADrainCancelsItsMoves(t *testing.T) {
	s := newDrainSpace(t)
	pod := SubjectPod("pinned")
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	pod = s.Start(pod)
	before := s.State(pod)
	drain := beginDrain(s, v1alpha1.NodeDrainSpec{PodSelector: onlyApp("pinned")})
	Eventually(t, func() error { return Expect(len(s.Pods()) == 2, "no replacement waits") })

	s.Kubectl("delete", "nodedrain", drain.Name)

	awaitNode1(s, "back in service", false, "")
	Eventually(t, func() error { return Expect(len(s.Migrations()) == 0 && len(s.Pods()) == 1, "the move goes on") })
	s.RequireRunsOn(pod, before)
}
