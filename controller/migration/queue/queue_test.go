package queue

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

type cluster struct{ Queue }

func newCluster(total int32, each v1alpha1.MigrationLimits) *cluster {
	c := &cluster{Queue{Now: time.Unix(1000, 0), ClusterLimit: total}}
	c.Cluster = preflight.Cluster{Nodes: map[string]*corev1.Node{}, Agents: map[string]*v1alpha1.MigrationNode{}}
	for _, name := range []string{"a", "b", "c", "d"} {
		c.Cluster.Nodes[name] = &corev1.Node{}
		c.Cluster.Agents[name] = &v1alpha1.MigrationNode{Status: v1alpha1.MigrationNodeStatus{Limits: each}}
	}
	return c
}

// add queues a migration of 10 bytes, in a namespace of its own. The result is good until the next call.
func (c *cluster) add(from, to string) *migration {
	c.All = append(c.All, migration{
		ObjectMeta: metav1.ObjectMeta{Namespace: fmt.Sprint(len(c.All)), UID: types.UID(fmt.Sprint(len(c.All))), CreationTimestamp: metav1.Unix(int64(len(c.All)), 0)},
		Spec:       v1alpha1.PodMigrationSpec{TargetNode: to},
		Status: v1alpha1.PodMigrationStatus{
			Phase: v1alpha1.PhaseQueued, SourceNode: from, Source: &v1alpha1.SourceReport{State: v1alpha1.SourceChecked, MemoryBytes: 10},
			Ledger: v1alpha1.Ledger{Since: metav1.NewMicroTime(c.Now)}, StartTime: new(metav1.NewTime(c.Now)),
		},
	})
	return &c.All[len(c.All)-1]
}

func (c *cluster) reasons() (reasons []v1alpha1.Reason) {
	for i := range c.All {
		reasons = append(reasons, "")
		if wait := c.Wait(&c.All[i]); wait != nil {
			reasons[i] = wait.Reason
		}
	}
	return reasons
}

func TestEachLimitHasItsReasonAndABusyNodeHoldsUpNoOther(t *testing.T) {
	c := newCluster(2, v1alpha1.MigrationLimits{Outgoing: 1, Incoming: 1})
	c.add("a", "b")
	c.add("a", "")
	c.add("c", "b")
	c.add("b", "a")
	c.add("d", "c")
	assert.Equal(t, []v1alpha1.Reason{"", v1alpha1.ReasonSourceBusy, v1alpha1.ReasonTargetBusy, "", v1alpha1.ReasonClusterBusy}, c.reasons())

	c = newCluster(0, v1alpha1.MigrationLimits{StagingBytes: 25})
	for range 3 {
		c.add("a", "b")
	}
	assert.Equal(t, []v1alpha1.Reason{"", "", v1alpha1.ReasonTargetBusy}, c.reasons())
}

func TestADryRunNeitherWaitsNorHoldsUp(t *testing.T) {
	c := newCluster(1, v1alpha1.MigrationLimits{})
	for i := range 3 {
		c.add("a", "b")
		c.All[i].Status.Phase, c.All[i].Spec.DryRun = v1alpha1.PhasePreflight, i != 1
	}
	assert.Equal(t, []v1alpha1.Reason{"", "", ""}, c.reasons())
}

func TestInAnyOrderOfStepsLimitsHoldTurnsAreFairAndAllEnd(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		each := v1alpha1.MigrationLimits{Outgoing: 1 + random.Int32N(3), Incoming: 1 + random.Int32N(2), StagingBytes: 10 * random.Int64N(3)}
		c := newCluster(1+random.Int32N(5), each)
		for range 12 {
			c.add([]string{"a", "b"}[random.IntN(2)], []string{"c", "d", ""}[random.IntN(3)])
		}
		underWay := func(m *migration) bool { return m.Status.Phase != v1alpha1.PhaseQueued && !m.Status.Phase.Final() }
		count := func(counts func(*migration) bool) (n int32) {
			for i := range c.All {
				if counts(&c.All[i]) {
					n++
				}
			}
			return n
		}
		for steps := 0; count(func(m *migration) bool { return !m.Status.Phase.Final() }) > 0; steps++ {
			require.Less(t, steps, 10_000, "seed %d is stuck", seed)
			i := random.IntN(len(c.All))
			m, status := &c.All[i], &c.All[i].Status
			switch {
			case c.Wait(m) != nil:
				continue
			case status.Phase == v1alpha1.PhaseQueued:
				require.False(t, slices.ContainsFunc(c.All[:i], func(older migration) bool {
					return older.Status.Phase == v1alpha1.PhaseQueued && older.Status.SourceNode == status.SourceNode && each.Outgoing == 1
				}), "seed %d: %d jumped the queue", seed, i)
				status.Phase = v1alpha1.PhaseScheduling
			case status.Phase == v1alpha1.PhaseScheduling:
				if status.TargetNode = m.Spec.TargetNode; status.TargetNode == "" {
					status.TargetNode = []string{"c", "d"}[random.IntN(2)]
				}
				status.Phase, status.Target = v1alpha1.PhaseParking, &v1alpha1.TargetReport{State: v1alpha1.TargetParked}
			case status.Phase == v1alpha1.PhaseParking:
				status.Phase = v1alpha1.PhaseCopying
			default:
				status.Phase = v1alpha1.PhaseSucceeded
			}
			require.LessOrEqual(t, count(underWay), c.ClusterLimit, "seed %d", seed)
			require.LessOrEqual(t, count(func(o *migration) bool { return underWay(o) && o.Status.SourceNode == status.SourceNode }), each.Outgoing, "seed %d", seed)
			require.LessOrEqual(t, count(func(o *migration) bool { return c.copying(o) && target(o) == target(m) }), each.Incoming, "seed %d", seed)
		}
	}
}

const goes, sourceBusy = v1alpha1.Reason(""), v1alpha1.ReasonSourceBusy

func TestAMoveThatCannotCopyHoldsNoPlace(t *testing.T) {
	for name, hamper := range map[string]func(*cluster, *v1alpha1.PodMigrationStatus){
		"unschedulable": func(_ *cluster, s *v1alpha1.PodMigrationStatus) { s.Ledger.Unplaced = true },
		"slow to park": func(c *cluster, s *v1alpha1.PodMigrationStatus) {
			s.Phase, c.Now = v1alpha1.PhaseParking, c.Now.Add(approachTime)
		},
		"stalled": func(c *cluster, s *v1alpha1.PodMigrationStatus) {
			s.Phase, c.Now = v1alpha1.PhaseCopying, c.Now.Add(idleTime)
		},
	} {
		c := newCluster(1, v1alpha1.MigrationLimits{Outgoing: 1})
		c.add("a", "").Status.Phase = v1alpha1.PhaseScheduling
		c.add("a", "")
		require.Equal(t, sourceBusy, c.reasons()[1])
		hamper(c, &c.All[0].Status)
		assert.Equal(t, goes, c.reasons()[1], name)

		c.All[1].Status.Phase, c.All[1].Status.Ledger.Since = v1alpha1.PhaseCopying, metav1.NewMicroTime(c.Now)
		c.All[0].Status.Phase, c.All[0].Status.Target = v1alpha1.PhaseParking, &v1alpha1.TargetReport{State: v1alpha1.TargetParked}
		assert.Equal(t, sourceBusy, c.reasons()[0], "one that was %s asks again", name)
	}
}

func TestEvictionsGoFirstAndUnderADeadlineWhatFits(t *testing.T) {
	c := newCluster(0, v1alpha1.MigrationLimits{Outgoing: 1, Bandwidth: 1})
	c.add("a", "")
	c.add("a", "").Spec.Evacuate = true
	for _, pod := range []struct {
		bytes    int64
		priority int32
	}{{100, 9}, {30, 0}, {20, 0}, {40, 1}} {
		m := c.add("a", "")
		m.Spec.Evacuate, m.Spec.Deadline = true, new(metav1.NewTime(c.Now.Add(time.Minute)))
		m.Status.Source.MemoryBytes, m.Status.Ledger.Priority = pod.bytes, pod.priority
	}
	c.Now = c.Now.Add(gatheringTime)
	for _, next := range []int{5, 4, 3, 2, 1, 0} {
		for i, reason := range c.reasons() {
			require.Equal(t, i == next, reason == goes && !c.All[i].Status.Phase.Final(), "%d, in the turn of %d", i, next)
		}
		c.All[next].Status.Phase = v1alpha1.PhaseSucceeded
	}
}

func TestAPodThatDoesNotFitWaitsForTheRestOfItsDrain(t *testing.T) {
	c := newCluster(0, v1alpha1.MigrationLimits{Outgoing: 1, Bandwidth: 1})
	m := c.add("a", "")
	m.Spec.Evacuate, m.Spec.Deadline, m.Status.Source.MemoryBytes = true, new(metav1.NewTime(c.Now.Add(time.Minute))), 100
	assert.Equal(t, []v1alpha1.Reason{sourceBusy}, c.reasons())
	c.Now = c.Now.Add(gatheringTime)
	assert.Equal(t, []v1alpha1.Reason{goes}, c.reasons())
}

func TestNoNamespaceTakesAllPlaces(t *testing.T) {
	c := newCluster(0, v1alpha1.MigrationLimits{Outgoing: 2})
	for range 3 {
		c.add("a", "").Namespace = "greedy"
	}
	assert.Equal(t, []v1alpha1.Reason{goes, sourceBusy, sourceBusy}, c.reasons())
	c.add("a", "")
	assert.Equal(t, []v1alpha1.Reason{goes, sourceBusy, sourceBusy, goes}, c.reasons())

	c.Cluster.Nodes["a"].Spec.Unschedulable = true
	for i := range c.All {
		c.All[i].Spec.Evacuate = true
	}
	assert.Equal(t, []v1alpha1.Reason{goes, sourceBusy, sourceBusy, goes}, c.reasons(), "in a drain they take turns")
	c.All = c.All[:3]
	assert.Equal(t, []v1alpha1.Reason{goes, goes, sourceBusy}, c.reasons(), "and none is left unused")
}

func TestAWaitLastsWhileThoseAheadMakeProgress(t *testing.T) {
	c := newCluster(0, v1alpha1.MigrationLimits{})
	c.add("a", "").Status.TargetPod = "ahead"
	m := c.add("a", "")
	m.Status.Reason, m.Status.Ledger.QueuedSince = sourceBusy, new(metav1.NewMicroTime(c.Now))
	assert.Equal(t, c.Now.Add(time.Minute), c.StallsAt(m, time.Minute))
	c.All[0].Status.Ledger.ProgressAt = new(metav1.NewMicroTime(c.Now.Add(time.Hour)))
	assert.Equal(t, c.Now.Add(time.Hour+time.Minute), c.StallsAt(m, time.Minute))
}

func TestOnlyACopyThatAWaitDependsOnIsItsProgress(t *testing.T) {
	c := newCluster(0, v1alpha1.MigrationLimits{})
	wait := func(m *migration, reason v1alpha1.Reason) {
		m.Status.Reason, m.Status.Ledger.QueuedSince = reason, new(metav1.NewMicroTime(c.Now))
	}
	wait(c.add("a", ""), sourceBusy)
	elsewhere := &c.add("c", "b").Status
	elsewhere.Phase, elsewhere.TargetPod, elsewhere.Ledger.ProgressAt = v1alpha1.PhaseCopying, "far", new(metav1.NewMicroTime(c.Now.Add(time.Hour)))
	assert.Equal(t, c.Now.Add(time.Minute), c.StallsAt(&c.All[0], time.Minute))

	// This one keeps its turn on a.
	ahead := c.add("a", "d")
	wait(ahead, v1alpha1.ReasonTargetBusy)
	assert.Equal(t, c.Now.Add(time.Minute), c.StallsAt(&c.All[0], time.Minute))
	ahead.Spec.TargetNode = "b"
	assert.Equal(t, c.Now.Add(time.Hour+time.Minute), c.StallsAt(&c.All[0], time.Minute))
	ahead.Spec.TargetNode, ahead.Status.Reason = "d", v1alpha1.ReasonClusterBusy
	assert.Equal(t, c.Now.Add(time.Hour+time.Minute), c.StallsAt(&c.All[0], time.Minute))
}
