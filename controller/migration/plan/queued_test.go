package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
)

func inQueue(t *testing.T) *scenario {
	s := inPreflight(t, v1alpha1.StrategyAuto)
	s.source(v1alpha1.SourceChecked)
	s.Wait = v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "Busy")
	s.expect(v1alpha1.PhaseQueued)
	return s
}

func TestEachWaitForATurnIsNamedAndStopsTheClock(t *testing.T) {
	s := inQueue(t)
	wait := func(phase v1alpha1.Phase, reason v1alpha1.Reason) {
		t.Helper()
		s.expect(phase)
		s.pass(time.Hour)
		s.expect(phase)
		assert.Equal(t, reason, s.status.Reason)
		assert.Contains(t, s.status.Message, reason)
	}
	wait(v1alpha1.PhaseQueued, v1alpha1.ReasonSourceBusy)
	s.Wait = nil
	s.expect(v1alpha1.PhaseScheduling, action.CreateReplacement)
	assert.Empty(t, s.status.Reason)

	s.bind("node2")
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	s.run(s.Replacement)
	s.target(v1alpha1.TargetAwaitingSpace)
	wait(v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)
	s.target(v1alpha1.TargetParked)
	s.Wait = v1alpha1.Problemf(v1alpha1.ReasonTargetBusy, "Busy")
	wait(v1alpha1.PhaseParking, v1alpha1.ReasonTargetBusy)

	s.Wait = nil
	s.expect(v1alpha1.PhaseCopying)
	assert.Empty(t, s.status.Reason)
	assert.Equal(t, 600*time.Second, s.status.Deadline.Sub(s.Now))
}

func TestAQueuedMigrationEndsWithItsCause(t *testing.T) {
	s := inQueue(t)
	s.cancel()
	s.expectFailure(v1alpha1.ReasonCancelled)

	s = inQueue(t)
	s.Source = nil
	s.expectFailure(v1alpha1.ReasonPodStopped)

	s = inQueue(t)
	s.Migration.Spec.TargetNode, s.Cluster.Nodes["node2"].Spec.Unschedulable = "node2", true
	s.expectFailure(v1alpha1.ReasonTargetUnschedulable)
}

func TestALeaderThatNobodyCanRelieveMovesLiveAfterAWhile(t *testing.T) {
	s := inPreflight(t, v1alpha1.StrategyLive)
	s.Migration.Spec.StepDown, s.Source.Annotations[v1alpha1.AnnotationDemote] = true, "80/demote"
	s.Leadership.Leader = &v1alpha1.Member{UID: s.Source.UID}
	s.source(v1alpha1.SourceChecked)
	for range 3 {
		s.expect(v1alpha1.PhaseQueued)
		require.Equal(t, v1alpha1.ReasonSteppingDown, s.status.Reason)
		s.pass(5 * time.Second)
	}
	s.expect(v1alpha1.PhaseScheduling, action.CreateReplacement)
}
