package plan

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replica"
)

// A sequential move's first attempt has a placeholder for a replacement, and ends when the
// old pod may be deleted. Each later attempt is one try at creating the real replacement.

const (
	// maxRestores are made on each of the two nodes.
	maxRestores = 3
	// firstTryPatience holds until both nodes have had a try. Later ones outlast
	// the six minutes after which Kubernetes detaches a dead node's volumes.
	firstTryPatience, laterTryPatience = 2 * time.Minute, 8 * time.Minute
	// schedulerLag is how long the scheduler may go on counting the pods that were deleted.
	schedulerLag = 10 * time.Second
)

// sequence says why the attempt cannot have the pod and its replacement at once, if it cannot.
func (d *decider) sequence() v1alpha1.Sequence {
	_, owner := preflight.Controller(d.Source.OwnerReferences)
	switch {
	case owner == preflight.KindStatefulSet, preflight.Unknown(owner):
		return v1alpha1.Sequence{Why: "its " + owner.Kind + " knows it by its name", KeepName: true}
	case !d.live() && d.hasHook():
		return v1alpha1.Sequence{} // The hook's state is worth more than a name.
	case d.Migration.Spec.KeepName:
		return v1alpha1.Sequence{Why: "it keeps its name", KeepName: true}
	case d.Placement.Crowded != "":
		return v1alpha1.Sequence{Why: "its own anti-affinity keeps a second pod out of its " + d.Placement.Crowded}
	case d.hasSingleNodeVolume() && (d.live() || preflight.OnePodAtATime(d.Survey.Volumes)):
		return v1alpha1.Sequence{Why: "a volume of its attaches to one node at a time"}
	}
	return v1alpha1.Sequence{}
}

// takeCheckpoint is the last moment at which the old pod can simply be thawed.
func (d *decider) takeCheckpoint() {
	if !deleted(d.Source) && d.disruption() != nil {
		d.giveUp(d.disruption())
	} else if d.reserved() {
		d.status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: d.status.Attempt, Node: d.status.TargetNode}
		d.nextTry(nil)
	}
}

// reserved reports whether the old pod may be deleted. Otherwise it sees to what is missing, or gives up.
func (d *decider) reserved() bool {
	switch {
	case d.cancelledOrLate("the pod's place to be reserved"):
	case d.ledger.Sequence.Template == "":
		d.recordTemplate()
	case d.ledger.Step != v1alpha1.StepReserving:
		if problem := d.lastLookAtVolumes(); problem != nil {
			d.giveUp(problem)
			break
		}
		d.step(v1alpha1.StepReserving)
		d.reservePlace()
	case !d.Unreserved:
		return true
	case d.waited(reservationPatience):
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonNotReserved, "The API server went on admitting other pods in the place of %s", d.Migration.Spec.PodName))
	}
	return false
}

// LooksAtVolumes reports whether the next decision may be a sequential move's last before
// the old pod's deletion, and so needs World.Placement and the survey of the volumes.
func LooksAtVolumes(status *v1alpha1.PodMigrationStatus) bool {
	return status.Sequential && status.Ledger.Step != v1alpha1.StepReserving &&
		(status.Phase == v1alpha1.PhaseHandingOff || status.Phase == v1alpha1.PhaseCopying && status.CurrentSource().State == v1alpha1.SourceStored)
}

// lastLookAtVolumes finds what has changed during the copy, or since the placeholder was placed.
func (d *decider) lastLookAtVolumes() *v1alpha1.Problem {
	problem := d.Placement.Unattachable[d.status.TargetNode]
	if problem != nil && d.Migration.Spec.TargetNode == "" {
		// The next attempt avoids that node.
		problem = v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", problem.Message)
	}
	return cmp.Or(d.Survey.Sharer, problem)
}

func (d *decider) recordTemplate() {
	var origin *replica.Origin
	if d.live() {
		needs, problem := d.needs()
		if problem != nil {
			d.giveUp(problem)
			return
		}
		origin = &needs.Origin
	}
	d.action, d.pod = RecordTemplate, replica.Template(d.Migration, d.Source, origin, d.ledger.Sequence.KeepName)
}

// Recorded returns the next move once RecordTemplate has stored the template in the object with that UID.
func Recorded(world World, template types.UID) Decision {
	d := newDecider(world)
	d.ledger.Sequence.Template = template
	return d.decision()
}

// nextTry follows the first attempt, or a try that can no longer resume the pod.
func (d *decider) nextTry(setback *v1alpha1.Problem) {
	status, sequence := d.status, &d.ledger.Sequence
	if setback != nil && (sequence.Setback == nil || setback.Reason == v1alpha1.ReasonTargetLost) {
		sequence.Setback = setback
	}
	sequence.PreviousPod, sequence.PreviousPodUID = status.TargetPod, status.TargetPodUID
	if sequence.KeepName {
		status.TargetPod = d.Migration.Spec.PodName
	}
	status.Attempt++
	status.TargetNode, status.TargetPodUID, status.TargetIPs, status.TargetOutOfService = d.nextNode(setback), "", nil, false
	status.HeldCopy = ""
	d.ledger.Cause, d.ledger.UndoneFrom = nil, ""
	if status.TargetNode == "" && d.live() {
		status.Strategy, status.Reason, d.ledger.Order = v1alpha1.StrategyHandoff, v1alpha1.ReasonCheckpointLost, v1alpha1.OrderRecreate
	}
	d.enter(v1alpha1.PhaseReplacing)
	d.step(v1alpha1.StepVacating)
	d.sayf("Deleting the earlier pods.")
}

// nextNode counts a try, and returns its node. Without one the pod starts afresh wherever it can.
func (d *decider) nextNode(setback *v1alpha1.Problem) string {
	sequence, source, last := &d.ledger.Sequence, d.status.SourceNode, d.status.TargetNode
	targetTries := sequence.Tries - sequence.SourceTries
	if sequence.Tries++; setback == nil {
		return last
	} else if !d.live() {
		return ""
	}
	target := d.status.Checkpoint.Node
	targetOpen := target != source && targetTries < maxRestores && !d.Cluster.OutOfService(target)
	sourceOpen := sequence.SourceTries < maxRestores && !d.Cluster.OutOfService(source)
	// A pod that goes back has not moved, so a fault that may have passed is no reason to.
	passing := setback.Reason.Info().Recourse == v1alpha1.RecourseRetry && d.Cluster.Target(target, source) == nil
	switch {
	case targetOpen && (passing || last == source || !sourceOpen):
		return target
	case sourceOpen:
		sequence.SourceTries++
		return source
	}
	return ""
}

// setback is why the try that is being undone failed.
func (d *decider) setback() *v1alpha1.Problem {
	if d.status.TargetOutOfService {
		return v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "Node %s was declared out of service, and what the pod may have done there is lost", d.status.TargetNode)
	}
	return mostTelling(append([]v1alpha1.Problem{*d.ledger.Cause}, d.agentProblems()...))
}

// replacing cannot be cancelled: the pod exists nowhere else.
func (d *decider) replacing() {
	switch {
	case d.ledger.Step == v1alpha1.StepVacating:
		d.vacating()
	case d.status.TargetPodUID == "" && d.Replacement == nil:
		d.createFromTemplate()
	default:
		d.status.TargetPodUID = cmp.Or(d.status.TargetPodUID, uidOf(d.Replacement))
		d.placing()
	}
}

func (d *decider) vacating() {
	switch stuck := cmp.Or(d.Source, d.Previous); {
	case !deleted(d.Source) || !deleted(d.Previous):
		d.action = Vacate
	case stuck == nil:
		d.step("")
		d.createFromTemplate()
	case len(stuck.Finalizers) > 0 && d.waited(patience):
		d.sayf("Waiting for the finalizers %s to let go of pod %s.", strings.Join(stuck.Finalizers, ", "), stuck.Name)
	case d.waited(patience) && (d.live() || d.Source == nil):
		// Neither pod can ever run again, whatever its node does.
		d.action = ForceVacate
	case d.Now.After(stuck.DeletionTimestamp.Add(patience)):
		d.sayf("Waiting for the old pod %s to stop. %s", stuck.Name, ifOffForGood(stuck.Spec.NodeName))
	default:
		d.sayf("Waiting for pod %s to end on %s.", stuck.Name, stuck.Spec.NodeName)
	}
}

func (d *decider) createFromTemplate() {
	if d.Template == nil {
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The ControllerRevision with the pod's spec was deleted"))
		return
	}
	d.action, d.pod = CreateReplacement, replica.FromTemplate(d.Template, d.status.SourceNode, d.status.TargetNode)
	d.sayf("Creating the replacement %s.", d.status.TargetPod)
}

// replacementRejected waits, since another node would be refused too, and to fail would lose the pod.
func (d *decider) replacementRejected(problem *v1alpha1.Problem) {
	if d.Migration.DeletionTimestamp != nil || problem.Reason == v1alpha1.ReasonReplacementLost && d.waited(patience) {
		d.fail(*v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "The replacement could not be created: %s", problem.Message))
		return
	}
	d.sayf("The old pod is gone, and its replacement is refused. Lift that, or delete this PodMigration to give the pod up: %s", problem.Message)
}

func (d *decider) placing() {
	pod := d.Replacement
	switch {
	case d.status.TargetNode == "" && pod != nil:
		// This is the last resort, so its owners get it wherever it is.
		d.enter(v1alpha1.PhaseFinishing)
		d.step(v1alpha1.StepAdopting)
	case d.tryFailed():
	case pod.Spec.NodeName == "":
		if refusal := unschedulable(pod); refusal != nil && d.waited(schedulerLag) {
			d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", d.status.TargetNode, refusal.Message))
		} else {
			d.sayf("Waiting for the scheduler to place the replacement %s.", pod.Name)
		}
	case !d.live():
		d.beginFinishing()
	case d.status.CurrentTarget().State != v1alpha1.TargetParked || d.addressUnseen():
		d.sayf("Waiting for %s.", d.parked())
	default:
		d.status.TargetIPs, d.ledger.ParkedRestarts = podIPs(pod), replica.Restarts(pod)
		d.enter(v1alpha1.PhaseRestoring)
		d.sayf("Waiting for the agent on %s to restore the pod.", d.status.TargetNode)
	}
}

func (d *decider) restoring() {
	if d.resumed() {
		d.beginFinishing()
	} else {
		d.tryFailed()
	}
}

// tryFailed gives up, and returns true, if this try will not bring the pod back.
func (d *decider) tryFailed() bool {
	allowed := laterTryPatience
	if tries := d.ledger.Sequence.SourceTries; tries == 0 || tries == 1 && d.status.TargetNode == d.status.SourceNode {
		allowed = firstTryPatience
	}
	problem := d.replacementProblem()
	switch {
	case d.agentGaveUp():
	case problem != nil:
		d.giveUp(problem)
	case d.waited(allowed):
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonDeadlineExceeded, "The pod had not resumed on %s after %s%s", d.status.TargetNode, allowed, holdup(d.Replacement)))
	default:
		return false
	}
	return true
}

// sequenceFailure returns why a sequential live move failed although the pod exists again.
func (d *decider) sequenceFailure() *v1alpha1.Problem {
	setback := d.ledger.Sequence.Setback
	if setback == nil || d.status.Checkpoint == nil {
		return nil
	}
	cause := strings.TrimRight(setback.Message, ". \n")
	restored := fmt.Sprintf("The pod was restored from its checkpoint as %s on %s", d.status.TargetPod, d.status.TargetNode)
	switch {
	case !d.live():
		return v1alpha1.Problemf(v1alpha1.ReasonCheckpointLost, "Pod %s started afresh, after %s: %s", d.status.TargetPod, setback.Reason, cause)
	case d.ledger.Cause != nil || d.lostOnArrival() != nil:
		return nil // That is graver.
	case d.status.TargetNode == d.status.SourceNode || setback.Reason == v1alpha1.ReasonTargetLost:
		return v1alpha1.Problemf(setback.Reason, "%s. %s", cause, restored)
	}
	return nil
}
