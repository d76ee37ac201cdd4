package plan

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// successorLag is how long a controller is given to make a pod in a deleted one's place.
const successorLag = 3 * time.Second

// findSuccessor is the Pending phase of a handoff after a deletion. Drover owns
// neither pod of such a handoff, so it has nothing to finish or to undo.
func (d *decider) findSuccessor() {
	d.status.Strategy = v1alpha1.StrategyHandoff
	_, err := v1alpha1.ParseHook(d.Source.Annotations[v1alpha1.AnnotationHandoff])
	switch successor := d.Survey.Successor; {
	case err != nil:
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonInvalidAnnotation, "The annotation %s is malformed: %v", v1alpha1.AnnotationHandoff, err))
	case d.Source.DeletionTimestamp == nil:
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "Pod %s is not being deleted", d.Source.Name))
	case successor == nil && d.waited(successorLag):
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The controller of %s made no pod in its place", d.Source.Name))
	case successor == nil:
		d.sayf("Waiting for the pod's controller to make its successor.")
	default:
		d.status.SourceNode, d.status.SourcePodUID = d.Source.Spec.NodeName, d.Source.UID
		d.status.TargetPod, d.status.TargetPodUID, d.ledger.Order = successor.Name, successor.UID, v1alpha1.OrderSuccessor
		d.enter(v1alpha1.PhaseHandingOff)
		d.sayf("Waiting for the successor %s to be ready.", successor.Name)
	}
}

func (d *decider) handingToSuccessor() {
	switch report, successor := d.status.CurrentSource(), d.Replacement; {
	case report.State == v1alpha1.SourceHandedOver:
		d.succeed()
	case report.State != "":
		d.fail(sourceProblems(report)...)
	case d.Migration.DeletionTimestamp != nil:
		d.fail(*cancelled())
	// The hook may have answered just before the pod ended.
	case (d.Source == nil || ended(d.Source)) && (d.status.HandoffPeerIP == "" || d.waited(hookGrace)):
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "Pod %s ended before it had handed over", d.Migration.Spec.PodName))
	case fate(successor) != "":
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s %s", d.status.TargetPod, fate(successor)))
	case d.late():
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonNoSuccessor, "The successor %s had not taken over after %s%s", successor.Name, d.allowance(), holdup(successor)))
	case d.status.HandoffPeerIP == "" && d.prepared():
		d.status.TargetNode, d.status.HandoffPeerIP, d.ledger.Restarts = successor.Spec.NodeName, successor.Status.PodIP, replica.Restarts(successor)
		d.step("")
		d.sayf("Waiting for the agent on %s to get 200 from the pod's handoff hook.", d.status.SourceNode)
	}
}
