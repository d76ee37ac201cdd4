package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
)

func (s *scenario) applyToStandby(done action.Action) {
	next := map[action.Action]func(observed.World) Decision{
		action.CatchUp: CaughtUp, action.Enlist: Enlisted, action.Shelter: Sheltered, action.Unshelter: Unsheltered,
		action.Relent: Relented, action.Loosen: func(w observed.World) Decision { return Loosened(w, true) },
	}[done]
	if next != nil {
		s.apply(next(s.World))
	}
}

// standingBy has a checkpoint of a Job's pod on node2.
func standingBy(t *testing.T) *scenario {
	s := newScenario(t, v1alpha1.StrategyLive)
	s.own("batch/v1", "Job")
	s.Source.Spec.RuntimeClassName, s.Source.Annotations[v1alpha1.AnnotationStandby] = new(v1alpha1.RuntimeClass), "10s"
	s.Migration.Name, s.Migration.Spec.Standby = v1alpha1.StandbyName(s.Source), "10s"
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.toScheduling()
	s.bind("node2")
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	s.expect(v1alpha1.PhaseStandby)
	s.source(v1alpha1.SourceCopying)
	s.status.Source.CleanedUp, s.status.Source.Standby.CheckpointAt = false, new(metav1.NewTime(s.Now))
	s.expect(v1alpha1.PhaseStandby)
	return s
}

func (s *scenario) node1Ready(status corev1.ConditionStatus) {
	s.Cluster.Nodes["node1"].Status.Conditions[0].Status = status
}

func (s *scenario) toDoubt() {
	s.Helper()
	s.node1Ready(corev1.ConditionUnknown)
	s.expect(v1alpha1.PhaseStandby)
	require.NotNil(s, s.status.Reservation, "the Job would start another pod")
	s.pass(reservationLag)
	s.expect(v1alpha1.PhaseStandby, action.Shelter)
}

func TestAStandbyResumesOnlyOnceItsSourceIsDeclaredOff(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.pass(longestHoldUp / 2)
	s.expect(v1alpha1.PhaseStandby)
	require.Empty(t, s.status.HeldCopy)

	s.Cluster.Nodes["node1"].Spec.Taints, s.Source = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}, nil
	s.expect(v1alpha1.PhaseStandby, action.Enlist)
	s.pass(policyLag)
	s.expect(v1alpha1.PhaseCopying)
	require.Equal(t, v1alpha1.HeldCopyResume, s.status.HeldCopy)
}

func TestALongDoubtFreesTheOwnerAndKeepsTheCheckpoint(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.pass(longestHoldUp)
	s.expect(v1alpha1.PhaseStandby, action.Loosen)
	s.pass(24 * time.Hour)
	s.expect(v1alpha1.PhaseStandby)
	require.True(t, s.status.Reservation.Until.Time.Before(s.Now), "the Job can add no pod")

	s.Cluster.Nodes["node1"].Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	s.expect(v1alpha1.PhaseStandby)
	require.True(t, s.status.Reservation.Until.After(s.Now), "the Job would start another pod")
	s.pass(reservationLag)
	s.expect(v1alpha1.PhaseStandby, action.Shelter, action.Enlist)
}

func TestAnOwnerStaysHeldBackIfAdmissionKeepsThePodFromStaying(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.apply(Loosened(s.World, false))
	s.pass(24 * time.Hour)
	s.expect(v1alpha1.PhaseStandby)
	require.True(t, s.status.Reservation.Until.After(s.Now))
}

func TestAPodIsNotKeptForAStandbyThatIsLostToo(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.Replacement = nil
	s.expect(v1alpha1.PhaseUndoing, action.Relent)
}

func TestAPodWhoseNodeComesBackGetsBackWhatItOwned(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.node1Ready(corev1.ConditionTrue)
	s.expect(v1alpha1.PhaseStandby, action.Unshelter)
	require.Nil(t, s.status.Reservation)
}

func TestAStandbyThatIsCancelledInDoubtGivesBackWhatItHeld(t *testing.T) {
	s := standingBy(t)
	s.toDoubt()
	s.cancel()
	s.target(v1alpha1.TargetAborted, v1alpha1.ReasonCancelled)
	s.status.Source.CleanedUp = true
	s.expectFailure(v1alpha1.ReasonCancelled, action.Relent, action.Unshelter, action.DeleteReplacement)
}

func TestAStandbyFollowsLabelsAndMakesWayForAnotherSpec(t *testing.T) {
	s := standingBy(t)
	s.Source.Labels["late"] = "label"
	s.expect(v1alpha1.PhaseStandby, action.CatchUp)
	s.Source.Spec.Containers[0].Image = "other"
	s.expect(v1alpha1.PhaseStandby)
	require.NotNil(t, s.status.Ledger.Standby.Dismissal)
}

func TestAMoveCallsForTheStandby(t *testing.T) {
	standby := standingBy(t)
	s := newScenario(t, v1alpha1.StrategyLive)
	s.Source, s.Standby, s.Migration.UID = standby.Source, standby.Migration, "caller"
	s.expect(v1alpha1.PhaseCopying)

	standby.Caller = s.Migration
	standby.expect(v1alpha1.PhaseStandby) // The caller may still withdraw.
	standby.expect(v1alpha1.PhaseStandby, action.Enlist)
	standby.pass(policyLag)
	standby.expect(v1alpha1.PhaseCopying)
	require.Equal(t, s.Migration.UID, standby.status.Ledger.Standby.Call.UID)
}

func TestAMoveGoesOnAloneIfTheStandbyEndsBeforeItAnswers(t *testing.T) {
	standby := standingBy(t)
	s := newScenario(t, v1alpha1.StrategyLive)
	s.Source, s.Standby = standby.Source, standby.Migration
	s.expect(v1alpha1.PhaseCopying)
	s.Standby = nil
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	require.False(t, s.status.Delegates())
}
