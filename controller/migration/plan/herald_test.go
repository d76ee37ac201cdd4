package plan

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
)

var testDisk = v1alpha1.Disk{Claim: "data", Driver: "disks", Handle: "1"}

// heralded returns a pod with that disk, which is being copied.
func heralded(t *testing.T, disk v1alpha1.Disk, beforehand func(*scenario)) *scenario {
	s := newScenario(t, v1alpha1.StrategyLive)
	s.own("apps/v1", "StatefulSet")
	s.Source.Annotations[v1alpha1.AnnotationInterimPod] = "false"
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.status.Ledger.SingleNodeVolume, s.status.Ledger.Disks = true, []v1alpha1.Disk{disk}
	s.toScheduling()
	beforehand(s)
	s.bind("node2")
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels, action.SendHerald)
	s.rejection = nil
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	s.expect(v1alpha1.PhaseCopying, action.RecordTemplate)
	return s
}

func asItIs(*scenario) {}

func (s *scenario) store() {
	s.source(v1alpha1.SourceStored)
	s.target(v1alpha1.TargetStored)
}

func TestAHeraldStaysUntilTheKubeletKnowsTheReplacement(t *testing.T) {
	s := heralded(t, testDisk, asItIs)
	assert.True(t, s.status.Ledger.Herald.Awaited)
	s.Cluster.Nodes["node2"].Status.VolumesInUse = []corev1.UniqueVolumeName{"kubernetes.io/csi/disks^1"}
	s.expect(v1alpha1.PhaseCopying)
	assert.False(t, s.status.Ledger.Herald.Awaited)

	s.store()
	s.expect(v1alpha1.PhaseReplacing, action.ForceVacate, action.CreateReplacement)
	s.Replacement.Status.StartTime = new(metav1.NewTime(s.Now))
	s.expect(v1alpha1.PhaseReplacing, action.DismissHerald)
}

func TestAHeraldGivesUpAClaimForOnePodBeforeTheReplacementAsksForIt(t *testing.T) {
	s := heralded(t, v1alpha1.Disk{OnePod: true}, asItIs)
	s.store()
	s.expect(v1alpha1.PhaseReplacing, action.ForceVacate, action.DismissHerald, action.CreateReplacement)
}

func TestAnUndoneMoveDismissesItsHeraldFirst(t *testing.T) {
	s := heralded(t, testDisk, asItIs)
	s.cancel()
	s.expectFailure(v1alpha1.ReasonCancelled, action.DismissHerald, action.DeleteReplacement)
}

func TestAPauseWaitsForAHeraldOnlyWhileThatMayHelp(t *testing.T) {
	s := heralded(t, testDisk, asItIs)
	s.pass(v1alpha1.HeraldPatience)
	s.expect(v1alpha1.PhaseCopying)
	assert.False(t, s.status.Ledger.Herald.Awaited, "the kubelet is silent")

	for name, beforehand := range map[string]func(*scenario){
		"it is refused":       func(s *scenario) { s.rejection = v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "No") },
		"the timeout is near": func(s *scenario) { s.pass(s.status.Deadline.Sub(s.Now) - 5*time.Second) },
		"the node ends soon": func(s *scenario) {
			s.Migration.Annotations = map[string]string{v1alpha1.AnnotationEvictionDue: s.Now.Add(30 * time.Second).Format(time.RFC3339)}
		},
	} {
		assert.False(t, heralded(t, testDisk, beforehand).status.Ledger.Herald.Awaited, name)
	}
}

// calledWithADisk returns a warm standby that a move has just called for, and that move.
func calledWithADisk(t *testing.T) (standby, caller *scenario) {
	s := newScenario(t, v1alpha1.StrategyLive)
	s.own("apps/v1", "StatefulSet")
	s.Source.Spec.RuntimeClassName, s.Source.Annotations[v1alpha1.AnnotationStandby] = new(v1alpha1.RuntimeClass), string(v1alpha1.StandbyWarm)
	s.Source.Annotations[v1alpha1.AnnotationInterimPod] = "false"
	s.Migration.Name, s.Migration.Spec.Standby = v1alpha1.StandbyName(s.Source), v1alpha1.StandbyWarm
	s.expect(v1alpha1.PhasePreflight, action.Propose)
	s.status.Ledger.SingleNodeVolume, s.status.Ledger.Disks = true, []v1alpha1.Disk{testDisk}
	s.toScheduling()
	s.bind("node2")
	s.expect(v1alpha1.PhaseParking, action.WithholdLabels)
	s.run(s.Replacement)
	s.target(v1alpha1.TargetParked)
	s.expect(v1alpha1.PhaseStandby, action.RecordTemplate)

	caller = newScenario(t, v1alpha1.StrategyLive)
	caller.Source, caller.Standby, caller.Migration.UID = s.Source, s.Migration, "caller"
	caller.expect(v1alpha1.PhaseCopying)
	s.Caller = caller.Migration
	s.expect(v1alpha1.PhaseStandby)
	return s, caller
}

func TestAStandbyHasAHeraldOnceItIsCalled(t *testing.T) {
	s, _ := calledWithADisk(t)
	s.expect(v1alpha1.PhaseCopying, action.SendHerald, action.RecordTemplate)
	assert.True(t, s.status.Ledger.Herald.Awaited)
}

func TestAStandbyWaitsForNoHeraldIfItsCallerIsShortOfTime(t *testing.T) {
	s, caller := calledWithADisk(t)
	caller.Migration.Annotations = map[string]string{v1alpha1.AnnotationEvictionDue: s.Now.Add(30 * time.Second).Format(time.RFC3339)}
	s.expect(v1alpha1.PhaseCopying, action.SendHerald, action.RecordTemplate)
	assert.False(t, s.status.Ledger.Herald.Awaited)
}

func TestAStandbyWhoseCallIsWithdrawnForgetsItsHerald(t *testing.T) {
	s, _ := calledWithADisk(t)
	s.Caller, s.status.Ledger.Herald = nil, v1alpha1.Herald{Pod: "herald", SentAt: new(metav1.NewMicroTime(s.Now)), Awaited: true}
	s.expect(v1alpha1.PhaseStandby, action.RecordTemplate, action.DismissHerald)
	assert.Zero(t, s.status.Ledger.Herald)
}
