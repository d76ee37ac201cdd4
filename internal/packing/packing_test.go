package packing

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// pack plans for nodes of 10 GiB, given each one's pods by their GiB. A pod of 0 is blocked.
func pack(adjust func(*World), sizes ...[]int64) *Plan {
	gibibytes := func(n int64) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(n<<30, resource.BinarySI)}
	}
	var (
		nodes  []corev1.Node
		agents []v1alpha1.MigrationNode
		pods   []corev1.Pod
		drains []*v1alpha1.NodeDrain
	)
	for i, held := range sizes {
		name, room := metav1.ObjectMeta{Name: fmt.Sprint("node", i+1)}, gibibytes(10)
		room[corev1.ResourcePods] = resource.MustParse("110")
		nodes = append(nodes, corev1.Node{ObjectMeta: name, Status: corev1.NodeStatus{
			Allocatable: room, Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		}})
		agents = append(agents, v1alpha1.MigrationNode{ObjectMeta: name, Status: v1alpha1.MigrationNodeStatus{
			Protocol: v1alpha1.OwnProtocol(), FreeDiskBytes: 1 << 40, FreeMemoryBytes: 1 << 40,
			Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}},
		}})
		drain := &v1alpha1.NodeDrain{Spec: v1alpha1.NodeDrainSpec{NodeName: name.Name}}
		for j, size := range held {
			entry := v1alpha1.DrainedPod{UID: types.UID(fmt.Sprint(name.Name, "-", j)), Outcome: v1alpha1.OutcomeMoved}
			if size == 0 {
				entry.Outcome = v1alpha1.OutcomeBlocked
			}
			drain.Status.Pods = append(drain.Status.Pods, entry)
			pods = append(pods, corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: entry.UID}, Spec: corev1.PodSpec{
				NodeName: name.Name, Containers: []corev1.Container{{Resources: corev1.ResourceRequirements{Requests: gibibytes(size)}}},
			}})
		}
		drains = append(drains, drain)
	}
	world := World{Cluster: preflight.NewCluster(nodes, agents, nil, time.Now()), Pods: pods}
	adjust(&world)
	return Pack(world, drains)
}

func TestWhichNodesAreEmptied(t *testing.T) {
	for name, c := range map[string]struct {
		sizes [][]int64
		want  []string
	}{
		"room is promised once":                     {[][]int64{{3, 3}, {3, 3}, {3, 3}}, []string{"node1"}},
		"two into one":                              {[][]int64{{2}, {2}, {2, 2}}, []string{"node1", "node2"}},
		"nothing fits":                              {[][]int64{{6}, {6}, {6}}, nil},
		"a blocked pod keeps its node":              {[][]int64{{0}, {1, 1}}, []string{"node2"}},
		"a node that stays gives back what it took": {[][]int64{{3, 7}, {4, 1, 1}, {1, 1, 1, 1}}, []string{"node2"}},
	} {
		t.Run(name, func(t *testing.T) {
			var emptied []string
			for _, node := range pack(func(*World) {}, c.sizes...).Nodes {
				if assert.Equal(t, node.CanBeEmptied, node.Why == ""); node.CanBeEmptied {
					emptied = append(emptied, node.Name)
				}
			}
			assert.Equal(t, c.want, emptied)
		})
	}
}

func TestAPodGoesToItsStandbyWhichHasTakenTheRoom(t *testing.T) {
	plan := pack(func(w *World) {
		w.Migrations = []v1alpha1.PodMigration{{
			Spec:   v1alpha1.PodMigrationSpec{Standby: v1alpha1.StandbyWarm},
			Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseStandby, SourcePodUID: "node1-0", TargetNode: "node2"},
		}}
	}, []int64{6}, []int64{6})
	assert.Equal(t, "node2", plan.Nodes[0].Pods[0].TargetNode)
}

func TestNoPlanCountsOnPreemption(t *testing.T) {
	plan := pack(func(w *World) { w.Pods[0].Spec.Priority = new(int32(1)) }, []int64{6}, []int64{6})
	assert.Equal(t, v1alpha1.ReasonTargetFull, plan.Nodes[0].Pods[0].Reason)
}
