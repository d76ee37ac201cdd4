package test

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
)

func TestMigrateRestartsNoBarePodAndNoJobUnasked(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	s.startJob(undumpable("job"))
	bare := s.start(undumpable("bare"))
	for _, pod := range []*corev1.Pod{bare, s.podOf("job")} {
		before := s.state(pod)
		output, err := s.try("drover", "migrate", pod.Name)
		require.Error(t, err, output)
		assert.Regexp(t, "userfaultfd(?s:.*)--strategy Handoff", output)
		s.requireRunsOn(pod, before)
	}

	lines := strings.Split(s.kubectl("drover", "migrate", bare.Name, "--strategy=Handoff"), "\n")

	assert.Contains(t, lines[1], "memory and files will not be kept")
	assert.Contains(t, lines[len(lines)-1], "memory and files were not kept")
}

func TestMigrateWarnsBeforeAndAfterAHandoffThatItChose(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	s.create(deploymentOf(undumpable("web"), 1))
	pod := s.podOf("web")
	s.state(pod)

	assert.Regexp(t, "(?s)memory and files will not be kept.*\n.*memory and files were not kept[^\n]*$", s.kubectl("drover", "migrate", pod.Name))
}

func TestADrainRestartsABarePodOnlyForAStatedFallback(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	pod := s.start(undumpable("bare"))
	before, spec := s.state(pod), v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare")}

	drain := s.awaitDrain(s.beginDrain(spec), v1alpha1.DrainPodsRemain)
	assert.Contains(t, drain.Status.Pods[0].Message, "spec.fallback: Handoff")
	s.requireRunsOn(pod, before)

	spec.Fallback = v1alpha1.FallbackHandoff
	assert.Equal(t, v1alpha1.OutcomeHandedOff, s.outcomes(s.awaitDrain(s.beginDrain(spec), ""))[pod.Name])
}

func TestADrainRestartsABarePodForADeadline(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	pod := s.start(undumpable("bare"))
	s.state(pod)

	drain := s.awaitDrain(s.beginDrain(v1alpha1.NodeDrainSpec{PodSelector: onlyApp("bare"), Deadline: new(metav1.NewTime(time.Now().Add(90 * time.Second)))}), "")

	assert.Equal(t, v1alpha1.OutcomeHandedOff, s.outcomes(drain)[pod.Name])
}

func TestCheckAsksWhetherANodeFitsAndWhatADrainWouldDo(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	blocker := undumpable("blocker")
	blocker.Labels[v1alpha1.LabelOnEviction] = "block"
	forecasts := map[*corev1.Pod]string{
		subjectPod("plain"):                "Live +CRIU +- +Moved",
		onBothEngines(subjectPod("stock")): "Live +Kubelet +- +Lost(?s:.*)on-eviction=migrate",
		pinned(subjectPod("pinned")):       "Fail +CRIU +TargetFull +Lost(?s:.*)node affinity",
		undumpable("odd"):                  "Fail +- +UnsupportedFile +HandedOff(?s:.*)--strategy Handoff",
		blocker:                            "Fail +- +UnsupportedFile +Blocked",
	}
	for pod := range forecasts {
		s.create(pod)
	}
	for pod, forecast := range forecasts {
		assert.Regexp(t, forecast, s.kubectl("drover", "check", s.pod(pod.Name).Name))
	}
}

func TestADryRunOfADrainGivesRoomAwayOnce(t *testing.T) {
	long(t)
	s := newDrainSpace(t)
	cordon(t, node3)
	// Node1 holds two such pods, and node2 one beside its own.
	allocatable := await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node2.Name}}, "there", func(*corev1.Node) bool { return true }).Status.Allocatable
	for i, node := range []string{node1.Name, node1.Name, node2.Name} {
		pod := subjectPod(fmt.Sprint("large-", i))
		pod.Labels["app"], pod.Spec.NodeName = "large", node
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(allocatable.Memory().Value()*2/5, resource.BinarySI)}
		s.start(pod)
	}

	plan := s.kubectl("drover", "drain", node1.Name, "--dry-run", "--selector=app=large")

	assert.Regexp(t, `large-\d +Moved +- +- +- +Moved`, plan)
	assert.Regexp(t, `large-\d +Blocked +- +- +TargetFull +Lost(?s:.*)too little room for memory`, plan)
}

func TestAScaleUpDuringAStockRuntimeMoveCostsNoPod(t *testing.T) {
	long(t)
	s := newSpace(t)
	s.create(deploymentOf(preferring(node1, onBothEngines(subjectPod("web"))), 1))
	old := s.podOf("web")
	startTarget := stop(t, node2, cluster.Agent)
	m := s.awaitPhase(s.begin(live(old, node2.Name)), v1alpha1.PhaseParking)
	s.kubectl("scale", "deployment/web", "--replicas=2")
	var added *corev1.Pod
	eventually(t, func() error {
		pods := s.pods()
		i := slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.Name != old.Name && pod.Name != m.Status.TargetPod })
		if i >= 0 {
			added = &pods[i]
		}
		return expect(i >= 0, "no pod was added")
	})
	added = s.pod(added.Name)
	before := s.state(added)

	startTarget()
	s.succeeded(m, v1alpha1.StrategyLive)

	s.awaitPods(2)
	s.requireRunsOn(added, before)
}
