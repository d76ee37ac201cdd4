package eviction

import (
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/queue"
	"drover.dev/drover/controller/preflight"
)

// evicted returns a case whose first eviction has begun a move.
func evicted(t *testing.T) (*Case, *v1alpha1.PodMigration) {
	c := &Case{
		Settings: Settings{Stall: 90 * time.Second, Restarters: DefaultRestarters()}, Now: time.Unix(1e9, 0), Name: "db",
		Pod: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "db", UID: "old", Labels: map[string]string{}, Annotations: map[string]string{}},
			Spec:       corev1.PodSpec{NodeName: "a", RuntimeClassName: new(v1alpha1.RuntimeClass), TerminationGracePeriodSeconds: new(int64(30))},
			Status:     corev1.PodStatus{Phase: corev1.PodRunning},
		},
		Queue: queue.Queue{Cluster: preflight.Cluster{Nodes: map[string]*corev1.Node{"a": {}, "b": {}}}},
	}
	require.Equal(t, Retry, c.ask())
	m := &c.Migrations[0]
	m.UID, m.Status = "move", v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseCopying, SourceNode: "a", SourcePodUID: "old"}
	m.Status.Ledger.Since = metav1.NewMicroTime(c.Now)
	return c, m
}

func (c *Case) ask() Answer {
	verdict := Judge(*c)
	if verdict.Annotate != nil {
		maps.Copy(verdict.Annotate.Annotations, verdict.Annotations)
	}
	if verdict.Create != nil {
		c.Migrations = append(c.Migrations, *verdict.Create)
	}
	return verdict.Answer
}

func (c *Case) end(m *v1alpha1.PodMigration, phase v1alpha1.Phase, reason v1alpha1.Reason) {
	m.Status.Phase, m.Status.Reason, m.Status.CompletionTime = phase, reason, new(metav1.NewTime(c.Now))
	if phase == v1alpha1.PhaseSucceeded {
		c.Pod.UID, c.Pod.Spec.NodeName, m.Status.TargetPodUID = "new", "b", "new"
	}
}

func TestAMoveThatHangsDoesNotHangTheEviction(t *testing.T) {
	c, m := evicted(t)
	c.Now = c.Now.Add(time.Hour)
	m.Status.Ledger.ProgressAt = new(metav1.NewMicroTime(c.Now))
	c.Now = c.Now.Add(c.Stall)
	assert.Equal(t, Retry, c.ask())
	c.Now = c.Now.Add(settleTime)
	assert.Equal(t, Proceed, c.ask())
	assert.Contains(t, Judge(*c).Message, "--eviction-stall")
	c.Pod.Labels[v1alpha1.LabelOnEviction] = "block"
	assert.Equal(t, Retry, c.ask())
	assert.Len(t, c.Migrations, 1)
}

func TestEveryDrainerOfANodeIsToldThatThePodHasLeftIt(t *testing.T) {
	c, m := evicted(t)
	c.Queue.Cluster.Nodes["a"].Spec.Unschedulable = true
	pod := c.Pod
	c.Pod, m.Status.Sequential = nil, true
	assert.Equal(t, Retry, c.ask(), "between the two pods")
	c.Pod = pod
	c.end(m, v1alpha1.PhaseSucceeded, "")
	assert.Equal(t, []Answer{Gone, Gone}, []Answer{c.ask(), c.ask()})

	c.Queue.Cluster.Nodes["b"].Spec.Unschedulable = true
	assert.Equal(t, Retry, c.ask(), "its new node is drained too")
	assert.Len(t, c.Migrations, 2)
}

func TestAFailureIsRememberedForAWhileUnlessTheBudgetCausedIt(t *testing.T) {
	c, m := evicted(t)
	c.end(m, v1alpha1.PhaseFailed, v1alpha1.ReasonTargetFull)
	assert.Equal(t, Proceed, c.ask())
	c.Now = c.Now.Add(failureMemory)
	assert.Equal(t, Retry, c.ask())
	assert.NotEqual(t, c.Migrations[0].Name, c.Migrations[1].Name)

	c, m = evicted(t)
	c.end(m, v1alpha1.PhaseFailed, v1alpha1.ReasonDisruptionBudget)
	assert.Equal(t, Retry, c.ask())
	assert.Len(t, c.Migrations, 2)
}

func TestTheTimeAllowedFitsTheNodesNotice(t *testing.T) {
	allowed := func(taint, own string, drains ...v1alpha1.NodeDrain) time.Duration {
		c, _ := evicted(t)
		c.Migrations, c.Pod.Annotations[v1alpha1.AnnotationEvictionTimeout] = nil, own
		c.NodeEnd = NodeEnd(&corev1.Node{Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: taint}}}}, drains, c.Now)
		if deadline := Judge(*c).Create.Spec.Deadline; deadline != nil {
			return deadline.Sub(c.Now)
		}
		return 0
	}
	assert.Equal(t, 10*time.Minute, allowed("", "10m"))
	assert.Zero(t, allowed("", "soon"))
	assert.Equal(t, 85*time.Second, allowed("aws-node-termination-handler/spot-itn", "10m"))
	assert.Equal(t, 15*time.Second, allowed("cloud.google.com/impending-node-termination", "10m"))
	assert.Equal(t, 265*time.Second, allowed("", "10m", v1alpha1.NodeDrain{Spec: v1alpha1.NodeDrainSpec{Deadline: new(metav1.Unix(1e9+300, 0))}}))
}

func TestANoticeThatComesDuringTheMoveEndsTheWait(t *testing.T) {
	c, m := evicted(t)
	c.NodeEnd = Deadline{c.Now.Add(time.Minute), "the notice"}
	assert.Equal(t, Retry, c.ask())
	c.Now = c.Now.Add(30*time.Second + settleTime)
	m.Status.Ledger.ProgressAt = new(metav1.NewMicroTime(c.Now))
	assert.Equal(t, Proceed, c.ask())
	assert.Contains(t, Judge(*c).Message, "the notice")
}

func TestAnEvictionMakesItsOwnMoveAfterAnothersHasFailed(t *testing.T) {
	c, m := evicted(t)
	m.Spec = v1alpha1.PodMigrationSpec{PodName: c.Name, TargetNode: "full"}
	c.end(m, v1alpha1.PhaseFailed, v1alpha1.ReasonTargetFull)
	assert.Equal(t, Retry, c.ask())
	assert.Len(t, c.Migrations, 2)
}

func TestWhoeverEvictsForARestartGetsOne(t *testing.T) {
	for user, answer := range map[string]Answer{
		"system:serviceaccount:kube-system:vpa-updater":          Proceed,
		"system:serviceaccount:argo:release-argo-rollouts":       Proceed,
		"system:serviceaccount:kube-system:cluster-autoscaler":   Retry,
		"system:serviceaccount:argo-rollouts:some-other-account": Retry,
	} {
		c, _ := evicted(t)
		c.Migrations, c.Requester = nil, user
		assert.Equal(t, answer, c.ask(), user)
	}
}

func TestTheDeschedulerIsToldOfEachMoveThatItMustCount(t *testing.T) {
	const text = "Eviction triggered evacuation"
	c, m := evicted(t)
	assert.Contains(t, Judge(*c).Message, text)
	source := c.Pod
	c.Pod, m.Status.TargetPodUID = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "copy", UID: "new"}}, "new"
	assert.Equal(t, Retry, c.ask())
	assert.NotContains(t, Judge(*c).Message, text, "of the replacement")

	c.Pod, c.Migrations, c.ByDescheduler = source, nil, true
	verdict := Judge(*c)
	assert.Equal(t, Retry, verdict.Answer)
	assert.Nil(t, verdict.Create, "it would not count a pod without the annotation")
	assert.Same(t, source, verdict.Mark)
	source.Annotations[v1alpha1.AnnotationEvictsInBackground] = ""
	assert.NotNil(t, Judge(*c).Create)
	assert.Contains(t, Judge(*c).Message, text)
}

func TestAWithdrawnRequestLetsNoEvictionThrough(t *testing.T) {
	c, m := evicted(t)
	m.Annotations[v1alpha1.AnnotationRespondsTo], m.DeletionTimestamp = "pod-1-db", new(metav1.NewTime(c.Now))
	c.end(m, v1alpha1.PhaseFailed, v1alpha1.ReasonCancelled)
	assert.Equal(t, Retry, c.ask())
}

func TestADrainIsNotToldThatAPodHasGoneWhichIsResumingOnItsNode(t *testing.T) {
	c, m := evicted(t)
	m.Status.Phase, m.Status.Snapshot, m.Status.Checkpoint = v1alpha1.PhaseReplacing, "snapshot", &v1alpha1.StoredCheckpoint{}
	c.Pod.UID, c.Pod.Spec.NodeName, m.Status.TargetPodUID = "new", "b", "new"
	c.Now = c.Now.Add(time.Hour)
	assert.Equal(t, Gone, c.ask())

	c.Queue.Cluster.Nodes["b"].Spec.Unschedulable = true
	assert.Equal(t, Retry, c.ask())
}

// bringBack ends the latest move, which has restored the pod on its node under a new name.
func (c *Case) bringBack(reason v1alpha1.Reason) {
	m, name := &c.Migrations[len(c.Migrations)-1], c.Name+"x"
	m.UID, c.Now = types.UID(m.Name), c.Now.Add(time.Second)
	m.Status = v1alpha1.PodMigrationStatus{
		SourceNode: "a", SourcePodUID: c.Pod.UID, TargetNode: "a", TargetPod: name, TargetPodUID: types.UID(name), Checkpoint: &v1alpha1.StoredCheckpoint{},
	}
	c.end(m, v1alpha1.PhaseFailed, reason)
	c.Name, c.Pod.Name, c.Pod.UID = name, name, types.UID(name)
}

func TestAnEvictionMovesAPodAgainThatHasLostItsRoom(t *testing.T) {
	c, _ := evicted(t)
	for try := 1; try <= v1alpha1.MaxMovesForRoom; try++ {
		require.Len(t, c.Migrations, try)
		c.bringBack(v1alpha1.ReasonTargetFull)
		assert.Equal(t, try == v1alpha1.MaxMovesForRoom, c.ask() == Proceed)
	}
}

func TestADrainsRetryLeadsToThePodThatWasBroughtBackAndToNoOther(t *testing.T) {
	heir, _ := evicted(t)
	heir.bringBack(v1alpha1.ReasonRestoreFailed)
	old := *heir
	old.Name, old.Pod = "db", nil
	assert.Nil(t, old.Bequest(), "nobody drains the node")

	heir.Queue.Cluster.Nodes["a"].Spec.Unschedulable = true
	bequest := old.Bequest()
	require.NotNil(t, bequest)
	assert.True(t, heir.Inherits(bequest))
	assert.Equal(t, Proceed, heir.ask(), "its move has failed")
	heir.Pod.UID = "afresh"
	assert.False(t, heir.Inherits(bequest))
}
