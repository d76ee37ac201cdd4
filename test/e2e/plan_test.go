package e2e

import (
	"bufio"
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/internal/packing"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

// startOn runs a Deployment of one pod on the node, and returns its program's state.
func startOn(s *Space, node *cluster.Machine, template *corev1.Pod) report.State {
	s.Helper()
	s.Create(DeploymentOf(Preferring(node, template), 1))
	pod := s.PodOf(template.Name)
	require.Equal(s, node.Name, pod.Spec.NodeName)
	return s.State(pod)
}

func TestFollowingThePlanPacksThreeHalfEmptyNodesIntoTwo(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	states := map[string]report.State{}
	for _, node := range Lab.Nodes {
		room := Await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}, "there", func(*corev1.Node) bool { return true }).Status.Allocatable
		for _, name := range []string{"a-" + node.Name, "b-" + node.Name} {
			template := SubjectPod(name, "--memory=1")
			template.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(room.Memory().Value()*26/100, resource.BinarySI)}
			states[name] = startOn(s, node, template)
		}
	}
	untouched := s.Kubectl("get", "pods,nodedrains,podmigrations", "-o", "name")

	var plan packing.Plan
	require.NoError(t, json.Unmarshal([]byte(s.Kubectl("drover", "plan", "-o", "json")), &plan))
	require.Equal(t, []bool{true, false, false}, []bool{plan.Nodes[0].CanBeEmptied, plan.Nodes[1].CanBeEmptied, plan.Nodes[2].CanBeEmptied})
	var targets []string
	for _, pod := range plan.Nodes[0].Pods {
		if pod.Namespace == s.Namespace {
			targets = append(targets, pod.TargetNode)
			assert.Equal(t, v1alpha1.OutcomeMoved, pod.Outcome)
			assert.Positive(t, pod.PredictedMilliseconds)
			assert.Greater(t, pod.Bytes, int64(1<<20))
		}
	}
	assert.ElementsMatch(t, []string{plan.Nodes[1].Name, plan.Nodes[2].Name}, targets, "no node has room for both")
	assert.Regexp(t, `(?s)Node node1 can be emptied.*Node node2 stays|Node node2 can be emptied.*Node node1 stays`, s.Kubectl("drover", "plan", "node1", "node2"))
	Eventually(t, func() error {
		now := s.Kubectl("get", "pods,nodedrains,podmigrations", "-o", "name")
		return Expect(now == untouched, "the plan has left:\n%s", now)
	})

	_, command, _ := strings.Cut(s.Kubectl("drover", "plan"), "To follow this plan, run: ")
	s.Type(command)
	used := map[string]int{}
	for name, before := range states {
		pod := s.PodOf(name)
		used[pod.Spec.NodeName]++
		s.RequireSame(AddressOf(pod, SubjectPort), before)
	}
	assert.Equal(t, []int{3, 3}, slices.Collect(maps.Values(used)))
	assert.Regexp(t, `TargetFull(?s:.*)No node can be emptied`, s.Kubectl("drover", "plan", slices.Min(slices.Collect(maps.Keys(used)))))
}

func TestSeveralNodesAreDrainedInTurnAndCancelledWithTheirHistoryKept(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	states := map[string]report.State{}
	for _, node := range []*cluster.Machine{Node1, Node2} {
		template := SubjectPod("on-"+node.Name, "--memory=1")
		template.Labels["tier"] = "test"
		states[template.Name] = startOn(s, node, template)
	}
	const ended = `drover_drains_total{outcome="Succeeded"}`
	earlier := sample(controllerMetrics(t), ended)

	s.Kubectl("drover", "drain", "--node-selector", corev1.LabelHostname+" in (node1, node2)", "--selector", "tier=test")
	moves := s.Migrations()
	require.Len(t, moves, 2, "no pod went to a node that was next")
	slices.SortFunc(moves, func(a, b Migration) int { return cmp.Compare(a.Status.SourceNode, b.Status.SourceNode) })
	assert.False(t, moves[1].CreationTimestamp.Before(moves[0].Status.CompletionTime))
	for name, before := range states {
		pod := s.PodOf(name)
		assert.Equal(t, Node3.Name, pod.Spec.NodeName)
		s.RequireSame(AddressOf(pod, SubjectPort), before)
	}
	assert.Equal(t, earlier+2, sample(controllerMetrics(t), ended))

	first := s.Kubectl("drover", "status", "node1", "-o", "name")
	s.Kubectl("drover", "drain", "node1", "--selector", "tier=test") // Both now hold the cordon.
	assert.Contains(t, s.Kubectl("drover", "cancel", "node/node1"), "Node node1 is not cordoned")
	awaitNode1(s, "back in service", false, "")
	assert.Regexp(t, `Phase: +Succeeded\nRequester: +\S+(?s:.*)on-node1\S+ +Moved +node3`, s.Kubectl("drover", "status", first))
	assert.Regexp(t, `node2-\w+ +node2 +Succeeded`, s.Kubectl("drover", "status"))
}

func TestACancelledDrainUndoesItsMovesAndStopsTheNext(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	pod := s.Start(pinned(SubjectPod("pinned", "--memory=1")))
	before := s.State(pod)
	s.Kubectl("drover", "drain", "node1", "node2", "--selector", "app=pinned", "--wait=false")
	m := s.AwaitPhase(migrationOf(s, pod), v1alpha1.PhaseScheduling)

	s.Kubectl("drover", "cancel", "node1")
	s.FailedWith(m, v1alpha1.ReasonCancelled)
	s.RequireRunsOn(pod, before)
	assert.Regexp(t, `Reason: +Cancelled`, s.Kubectl("drover", "status", "node1"))
	assert.Regexp(t, `Reason: +EarlierDrainFailed`, s.Kubectl("drover", "status", "node2", "--watch"))
	assert.NotContains(t, s.Kubectl("get", "nodes"), "SchedulingDisabled")
}

func TestNodesAreDrainedAtOnceAndAWatchEndsWithItsDrain(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	for _, node := range []*cluster.Machine{Node1, Node2} {
		stuck := SubjectPod("on-"+node.Name, "--memory=1")
		stuck.Labels["tier"], stuck.Spec.NodeName, stuck.Spec.NodeSelector = "test", node.Name, map[string]string{corev1.LabelHostname: node.Name}
		s.Start(stuck)
	}

	s.Kubectl("drover", "drain", "node1", "node2", "--nodes-at-once", "2", "--selector", "tier=test,app!=other", "--wait=false")
	Eventually(t, func() error {
		return Expect(sample(controllerMetrics(t), "drover_drains_active") == 2 && len(s.Migrations()) == 2, "they are not both under way")
	})

	watch := Lab.Kubectl(t.Context(), "drover", "status", "node2", "--watch")
	lines, err := watch.StdoutPipe()
	require.NoError(t, err)
	var complaint strings.Builder
	watch.Stderr = &complaint
	require.NoError(t, watch.Start())
	require.True(t, bufio.NewScanner(lines).Scan())
	s.Kubectl("delete", s.Kubectl("drover", "status", "node2", "-o", "name"))
	require.Error(t, watch.Wait())
	assert.Contains(t, complaint.String(), "was deleted")
}

func TestADryRunOfSeveralNodesCountsOnNoneOfThem(t *testing.T) {
	Long(t)
	s := newDrainSpace(t)
	allocatable := Await(s, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: Node3.Name}}, "there", func(*corev1.Node) bool { return true }).Status.Allocatable
	// Each node has room for two, and node3 for one more.
	for _, node := range Lab.Nodes {
		pod := SubjectPod("on-"+node.Name, "--memory=1")
		pod.Labels["tier"], pod.Spec.NodeName = "test", node.Name
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(allocatable.Memory().Value()*2/5, resource.BinarySI)}
		s.Start(pod)
	}

	said := s.Kubectl("drover", "drain", "node1", "node2", "--dry-run", "--selector", "tier=test")

	assert.Regexp(t, `on-node1 +Moved(?s:.*)on-node2 +Blocked +- +- +TargetFull`, said)
}
