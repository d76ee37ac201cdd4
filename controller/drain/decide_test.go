package drain

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
)

// running returns a pod, which is bare if owner is empty.
func running(name, owner string) corev1.Pod {
	pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Status: corev1.PodStatus{Phase: corev1.PodRunning}}
	pod.Spec.TerminationGracePeriodSeconds = new(int64(30))
	if owner != "" {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: owner, Controller: new(true)}}
	}
	return pod
}

// started returns a drain that has listed its pods.
func started(spec v1alpha1.NodeDrainSpec, pods ...corev1.Pod) *World {
	spec.NodeName, spec.Concurrency = "node1", 1
	w := &World{Now: time.Unix(0, 0), Stall: time.Minute, Drain: &v1alpha1.NodeDrain{Spec: spec}, Node: &corev1.Node{Spec: corev1.NodeSpec{Unschedulable: true}}, Pods: pods}
	w.step()
	return w
}

func (w *World) step() Decision {
	d := Decide(*w)
	w.Drain.Status = d.Status
	for _, m := range d.Moves {
		w.Migrations = append(w.Migrations, *m)
	}
	return d
}

// finish ends the latest migration, and removes its pod if it succeeded.
func (w *World) finish(reason v1alpha1.Reason) {
	status := v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseFailed, Strategy: v1alpha1.StrategyLive, Reason: reason, CompletionTime: &metav1.Time{Time: w.Now}}
	if reason == "" {
		status.Phase, status.TargetNode, w.Pods = v1alpha1.PhaseSucceeded, "node2", w.Pods[1:]
	}
	w.Migrations[len(w.Migrations)-1].Status = status
}

func TestPodsLeaveByPriorityOneAtATimeAndLeadersLast(t *testing.T) {
	urgent, leader := running("urgent", "ReplicaSet"), running("a-leader", "ReplicaSet")
	urgent.Spec.Priority, leader.Spec.Priority, leader.Labels = new(int32(1)), new(int32(2)), map[string]string{v1alpha1.LabelLeader: "true"}
	w := started(v1alpha1.NodeDrainSpec{Fallback: v1alpha1.FallbackAuto}, urgent, running("plain", "ReplicaSet"), leader, running("logs", "DaemonSet"))

	for _, name := range []string{"urgent", "plain", "a-leader"} {
		moves := w.step().Moves
		require.Len(t, moves, 1)
		assert.Equal(t, name, moves[0].Spec.PodName)
		assert.Empty(t, w.step().Moves)
		w.finish("")
	}

	w.Attached = []string{"data"}
	assert.Equal(t, "Waiting for volumes to be detached: data.", w.step().Status.Message)
	w.Attached = nil
	assert.Equal(t, "The pods have left: 3 Moved, 1 Skipped.", w.step().Status.Message)
	assert.Equal(t, v1alpha1.PhaseSucceeded, w.Drain.Status.Phase)
}

func TestAPodThatCannotMoveIsEvictedOnlyIfTheSpecAllows(t *testing.T) {
	for name, c := range map[string]struct {
		owner    string
		fallback v1alpha1.Fallback
		force    bool
		evicted  bool
	}{
		"a replica":                  {"ReplicaSet", v1alpha1.FallbackAuto, false, true},
		"a replica with no fallback": {"ReplicaSet", v1alpha1.FallbackNone, true, false},
		"a bare pod":                 {"", v1alpha1.FallbackAuto, false, false},
		"a bare pod, to be evicted":  {"", v1alpha1.FallbackEvict, false, false},
		"a bare pod, by force":       {"", v1alpha1.FallbackAuto, true, true},
	} {
		w := started(v1alpha1.NodeDrainSpec{Fallback: c.fallback, Force: c.force}, running("app", c.owner))
		w.step()
		w.finish(v1alpha1.ReasonDevice)
		d := w.step()
		assert.Equal(t, c.evicted, len(d.Evictions) == 1, name)
		assert.Equal(t, !c.evicted, d.Status.Reason == v1alpha1.DrainPodsRemain, name)
	}
}

func TestADeadlineEvictsInTimeForThePodToEnd(t *testing.T) {
	deadline := time.Unix(600, 0)
	w := started(v1alpha1.NodeDrainSpec{Fallback: v1alpha1.FallbackAuto, Deadline: &metav1.Time{Time: deadline}}, running("app", ""))
	assert.False(t, w.step().Moves[0].Spec.AllowRestart)
	w.finish(v1alpha1.ReasonDevice)
	assert.Empty(t, w.step().Evictions)

	w.Now = deadline.Add(-13 * time.Second)
	d := w.step()
	require.Len(t, d.Evictions, 1)
	assert.EqualValues(t, 10, *d.Evictions[0].GraceSeconds)
	d.Evicted(d.Evictions[0].Pod, apierrors.NewTooManyRequests("no", 1))
	assert.Equal(t, v1alpha1.OutcomeBlocked, d.Status.Pods[0].Outcome)

	w.Now = deadline
	assert.Equal(t, v1alpha1.DrainDeadlinePassed, w.step().Status.Reason)
}

func TestNothingBeginsAfterTheWindowOrAnUncordon(t *testing.T) {
	for reason, change := range map[v1alpha1.DrainReason]func(*World){
		v1alpha1.DrainWindowClosed: func(w *World) { w.Now = w.Now.Add(time.Minute) },
		v1alpha1.DrainUncordoned:   func(w *World) { w.Node.Spec.Unschedulable = false },
		v1alpha1.DrainNodeNotFound: func(w *World) { w.Node = nil },
	} {
		w := started(v1alpha1.NodeDrainSpec{WindowSeconds: 60}, running("app", "ReplicaSet"))
		change(w)
		d := w.step()
		assert.Equal(t, reason, d.Status.Reason)
		assert.Zero(t, len(d.Moves)+len(d.Evictions), reason)
	}
}

func TestAPodWhoseStandbyWaitsForWordOfItsNodeIsLeftAlone(t *testing.T) {
	w := started(v1alpha1.NodeDrainSpec{Force: true}, running("job", "Job"))
	standby := v1alpha1.PodMigration{Spec: v1alpha1.PodMigrationSpec{Standby: "10s"}, Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseStandby, SourcePodUID: "job"}}
	standby.Status.Ledger.Standby.InDoubtSince = new(metav1.NewMicroTime(w.Now))
	w.Migrations = append(w.Migrations, standby)

	d := w.step()
	assert.Empty(t, d.Moves)
	assert.Empty(t, d.Evictions)
	assert.Equal(t, v1alpha1.PhaseDraining, d.Status.Phase)
	w.Migrations[0].Status.Ledger.Standby.InDoubtSince = nil
	assert.Len(t, w.step().Moves, 1)
}

func TestADrainWhoseTurnComesAfterItsWindowDoesNotBegin(t *testing.T) {
	w := started(v1alpha1.NodeDrainSpec{StartTime: new(metav1.Unix(-60, 0)), WindowSeconds: 60}, running("web", "ReplicaSet"))
	assert.Equal(t, v1alpha1.DrainWindowClosed, w.Drain.Status.Reason)
	assert.Nil(t, w.Drain.Status.StartTime)
}

func TestAPodThatHasLostItsRoomIsMovedAgain(t *testing.T) {
	w := started(v1alpha1.NodeDrainSpec{Fallback: v1alpha1.FallbackAuto}, running("db", "StatefulSet"))
	require.Len(t, w.step().Moves, 1)
	w.finish(v1alpha1.ReasonTargetFull)
	w.Migrations[0].Status.Checkpoint = &v1alpha1.StoredCheckpoint{}
	assert.Len(t, w.step().Moves, 1)
}

func TestAnInterimPodThatCannotGetItsNameIsNamedAndEndsTheDrain(t *testing.T) {
	w := started(v1alpha1.NodeDrainSpec{Fallback: v1alpha1.FallbackAuto})
	status := v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseFinishing, TargetPodUID: "interim", Message: "Waiting for another try."}
	status.Ledger.Step, status.Ledger.Rename.Failures = v1alpha1.StepRenaming, v1alpha1.MaxRenames
	status.Ledger.Owners = running("db", "StatefulSet").OwnerReferences
	w.Pods, w.Migrations = []corev1.Pod{running("interim", "")}, []v1alpha1.PodMigration{{ObjectMeta: metav1.ObjectMeta{Name: "move"}, Status: status}}

	ended := w.step().Status

	assert.Equal(t, v1alpha1.DrainPodsRemain, ended.Reason)
	require.Len(t, ended.Pods, 1)
	assert.Equal(t, status.Message, ended.Pods[0].Message)
}
