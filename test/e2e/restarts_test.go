package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestMigrateRestartsNoBarePodAndNoJobUnasked(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	startJob(s, undumpable("job"))
	bare := s.Start(undumpable("bare"))
	for _, pod := range []*corev1.Pod{bare, s.PodOf("job")} {
		before := s.State(pod)
		output, err := s.Try("drover", "migrate", pod.Name)
		require.Error(t, err, output)
		assert.Regexp(t, "userfaultfd(?s:.*)--strategy Handoff", output)
		s.RequireRunsOn(pod, before)
	}

	lines := strings.Split(s.Kubectl("drover", "migrate", bare.Name, "--strategy=Handoff"), "\n")

	assert.Contains(t, lines[1], "memory and files will not be kept")
	assert.Contains(t, lines[len(lines)-1], "memory and files were not kept")
}

func TestMigrateWarnsBeforeAndAfterAHandoffThatItChose(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(undumpable("web"), 1))
	pod := s.PodOf("web")
	s.State(pod)

	assert.Regexp(t, "(?s)memory and files will not be kept.*\n.*memory and files were not kept[^\n]*$", s.Kubectl("drover", "migrate", pod.Name))
}

func TestADrainRestartsABarePodOnlyForAStatedFallback(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	pod := s.Start(undumpable("bare"))
	before, spec := s.State(pod), v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare")}

	drain := awaitDrain(s, beginDrain(s, spec), v1alpha1.DrainPodsRemain)
	assert.Contains(t, drain.Status.Pods[0].Message, "spec.fallback: Handoff")
	s.RequireRunsOn(pod, before)

	spec.Fallback = v1alpha1.FallbackHandoff
	assert.Equal(t, v1alpha1.OutcomeHandedOff, outcomes(s, awaitDrain(s, beginDrain(s, spec), ""))[pod.Name])
}

func TestADrainRestartsABarePodForADeadline(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	pod := s.Start(undumpable("bare"))
	s.State(pod)

	drain := awaitDrain(s, beginDrain(s, v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare"), Deadline: new(metav1.NewTime(time.Now().Add(90 * time.Second)))}), "")

	assert.Equal(t, v1alpha1.OutcomeHandedOff, outcomes(s, drain)[pod.Name])
}

func TestCheckAsksWhetherANodeFitsAndWhatADrainWouldDo(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	blocker := undumpable("blocker")
	blocker.Labels[v1alpha1.LabelOnEviction] = "block"
	forecasts := map[*corev1.Pod]string{
		SubjectPod("plain"):                   "Live +CRIU +- +Moved",
		fromBothRuntimes(SubjectPod("stock")): "Live +Runc +- +Lost(?s:.*)on-eviction=migrate",
		pinned(SubjectPod("pinned")):          "Fail +CRIU +TargetFull +Suspended(?s:.*)node affinity",
		undumpable("odd"):                     "Fail +- +UnsupportedFile +HandedOff(?s:.*)--strategy Handoff",
		blocker:                               "Fail +- +UnsupportedFile +Blocked",
	}
	for pod := range forecasts {
		s.Create(pod)
	}
	for pod, forecast := range forecasts {
		assert.Regexp(t, forecast, s.Kubectl("drover", "check", s.Pod(pod.Name).Name))
	}
}

func TestADryRunOfADrainGivesRoomAwayOnce(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	Cordon(t, Node3)
	// Node1 holds two such pods, and node2 one beside its own.
	allocatable := Await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: Node2.Name}}, "there", func(*corev1.Node) bool { return true }).Status.Allocatable
	for i, node := range []string{Node1.Name, Node1.Name, Node2.Name} {
		pod := SubjectPod(fmt.Sprint("large-", i))
		pod.Labels["app"], pod.Spec.NodeName = "large", node
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(allocatable.Memory().Value()*2/5, resource.BinarySI)}
		s.Start(pod)
	}

	plan := s.Kubectl("drover", "drain", Node1.Name, "--dry-run", "--selector=app=large")

	assert.Regexp(t, `large-\d +Moved +- +- +- +Moved`, plan)
	assert.Regexp(t, `large-\d +Blocked +- +- +TargetFull +Suspended(?s:.*)too little room for memory`, plan)
}

func TestAScaleUpDuringAStockRuntimeMoveCostsNoPod(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	s.Create(DeploymentOf(Preferring(Node1, fromBothRuntimes(SubjectPod("web"))), 1))
	old := s.PodOf("web")
	startTarget := Stop(t, Node2, cluster.Agent)
	m := s.AwaitPhase(s.Begin(Live(old, Node2.Name)), v1alpha1.PhaseParking)
	s.Kubectl("scale", "deployment/web", "--replicas=2")
	var added *corev1.Pod
	Eventually(t, func() error {
		pods := s.Pods()
		i := slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.Name != old.Name && pod.Name != m.Status.TargetPod })
		if i >= 0 {
			added = &pods[i]
		}
		return Expect(i >= 0, "no pod was added")
	})
	added = s.Pod(added.Name)
	before := s.State(added)

	startTarget()
	s.Succeeded(m, v1alpha1.StrategyLive)

	s.AwaitPods(2)
	s.RequireRunsOn(added, before)
}
