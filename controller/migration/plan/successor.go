package plan

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// successorLag is how long a controller is given to make a pod in a deleted one's place.
const successorLag = 3 * time.Second

// successor hands a deleted pod's state to the pod that its controller has made.
type successor struct {
	*move
	outcome outcome
}

// find is the Pending phase of a handoff after a deletion. Drover owns
// neither pod of such a handoff, so it has nothing to finish or to undo.
func (s successor) find() {
	s.status.Strategy = v1alpha1.StrategyHandoff
	_, err := v1alpha1.ParseHook(s.Source.Annotations[v1alpha1.AnnotationHandoff])
	switch successor := s.Survey.Successor; {
	case err != nil:
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationHandoff, err))
	case s.Source.DeletionTimestamp == nil:
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "Pod %s is not being deleted", s.Source.Name))
	case successor == nil && s.waited(successorLag):
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The controller of %s made no pod in its place", s.Source.Name))
	case successor == nil:
		s.sayf("Waiting for the pod's controller to make its successor.")
	default:
		s.status.SourceNode, s.status.SourcePodUID = s.Source.Spec.NodeName, s.Source.UID
		s.status.TargetPod, s.status.TargetPodUID, s.ledger.Order = successor.Name, successor.UID, v1alpha1.OrderSuccessor
		s.enter(v1alpha1.PhaseHandingOff)
		s.sayf("Waiting for the successor %s to be ready.", successor.Name)
	}
}

func (s successor) handOver() {
	switch report, successor := s.status.CurrentSource(), s.Replacement; {
	case report.State == v1alpha1.SourceHandedOver:
		s.outcome.succeed()
	case report.State != "":
		s.outcome.fail(sourceProblems(report)...)
	case s.Migration.DeletionTimestamp != nil:
		s.outcome.fail(*cancelled())
	// The hook may have answered just before the pod ended.
	case (s.Source == nil || preflight.Finished(s.Source)) && (s.status.HandoffPeerIP == "" || s.waited(hookGrace)):
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s ended before it had handed over", s.Migration.Spec.PodName))
	case fate(successor) != "":
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s %s", s.status.TargetPod, fate(successor)))
	case s.late():
		s.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s had not taken over after %s%s", successor.Name, s.allowance(), holdup(successor)))
	case s.status.HandoffPeerIP == "" && s.prepared():
		s.status.TargetNode, s.status.HandoffPeerIP, s.ledger.Restarts = successor.Spec.NodeName, successor.Status.PodIP, replacement.Restarts(successor)
		s.step("")
		s.sayf("Waiting for the agent on %s to get 200 from the pod's handoff hook.", s.status.SourceNode)
	}
}
