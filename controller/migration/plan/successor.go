package plan

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// successorLag is how long a controller is given to make a pod in a deleted one's place.
const successorLag = 3 * time.Second

// successor hands a deleted pod's state to the pod that its controller has made.
type successor struct {
	*steps.Move
	outcome steps.Outcome
}

// find is the Pending phase of a handoff after a deletion. Drover owns
// neither pod of such a handoff, so it has nothing to finish or to undo.
func (s successor) find() {
	s.Status.Strategy = v1alpha1.StrategyHandoff
	_, err := v1alpha1.ParseHook(s.Source.Annotations[v1alpha1.AnnotationHandoff])
	switch successor := s.Survey.Successor; {
	case err != nil:
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationHandoff, err))
	case s.Source.DeletionTimestamp == nil:
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "Pod %s is not being deleted", s.Source.Name))
	case successor == nil && s.Waited(successorLag):
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The controller of %s made no pod in its place", s.Source.Name))
	case successor == nil:
		s.Sayf("Waiting for the pod's controller to make its successor.")
	default:
		s.Status.SourceNode, s.Status.SourcePodUID = s.Source.Spec.NodeName, s.Source.UID
		s.Status.TargetPod, s.Status.TargetPodUID, s.Ledger.Order = successor.Name, successor.UID, v1alpha1.OrderSuccessor
		s.Enter(v1alpha1.PhaseHandingOff)
		s.Sayf("Waiting for the successor %s to be ready.", successor.Name)
	}
}

func (s successor) handOver() {
	switch report, successor := s.Status.CurrentSource(), s.Replacement; {
	case report.State == v1alpha1.SourceHandedOver:
		s.outcome.Succeed()
	case report.State != "":
		s.outcome.Fail(observed.SourceProblems(report)...)
	case s.Cancelled():
		s.outcome.Fail(*steps.Cancellation())
	// The hook may have answered just before the pod ended.
	case (s.Source == nil || preflight.Finished(s.Source)) && (s.Status.HandoffPeerIP == "" || s.Waited(hookGrace)):
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s ended before it had handed over", s.Migration.Spec.PodName))
	case observed.Fate(successor) != "":
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s %s", s.Status.TargetPod, observed.Fate(successor)))
	case s.Late():
		s.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s had not taken over after %s%s", successor.Name, s.Allowance(), observed.Holdup(successor)))
	case s.Status.HandoffPeerIP == "" && s.Prepared():
		s.Status.TargetNode, s.Status.HandoffPeerIP, s.Ledger.Restarts = successor.Spec.NodeName, successor.Status.PodIP, replacement.Restarts(successor)
		s.Step("")
		s.Sayf("Waiting for the agent on %s to get 200 from the pod's handoff hook.", s.Status.SourceNode)
	}
}
