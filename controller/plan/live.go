package plan

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replica"
)

func (d *decider) inspection() string {
	if d.status.CurrentSource().Queued {
		return fmt.Sprintf("the agent on %s to inspect the pod, after those that are ahead of it", d.status.SourceNode)
	}
	return fmt.Sprintf("the agent on %s to inspect the pod", d.status.SourceNode)
}

func (d *decider) preflight() {
	if d.sourceStopped() || d.sourceRestarted() || d.status.Phase == v1alpha1.PhasePreflight && d.cancelledOrLate(d.inspection()) {
		return
	}
	report := d.status.CurrentSource()
	switch report.State {
	case v1alpha1.SourceChecked:
	case v1alpha1.SourceRefused, v1alpha1.SourceUndone:
		d.leaveQueue()
		problems := sourceProblems(report)
		if d.status.Attempt > 1 && problems[0].Reason == v1alpha1.ReasonPodNotRunning {
			problems = []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "The pod has stopped since the last attempt: %s", problems[0].Message)}
		}
		d.conclude(problems...)
		return
	default:
		d.await(d.inspection())
		return
	}

	if d.containerFinished() {
		return
	}
	if _, owner := preflight.Controller(d.Source.OwnerReferences); owner == preflight.KindJob && report.Engine == v1alpha1.EngineKubelet && !d.status.Sequential {
		d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime,
			"A pod on the stock runtime is deleted before the commit, which its Job would count as a failure"))
		return
	}
	if problem := d.nodeObjection(); problem != nil {
		d.giveUp(problem)
		return
	}
	d.status.Engine = report.Engine
	if d.Migration.Spec.DryRun {
		d.forecast()
		return
	}
	if !d.mayBegin() {
		return
	}
	d.status.TargetPod = replica.Name(d.Migration, d.Source)
	d.enter(v1alpha1.PhaseScheduling)
	d.sayf("Creating the replacement %s.", d.status.TargetPod)
}

// containerFinished gives up, and returns true, if a container has finished since the source's agent saw it run.
func (d *decider) containerFinished() bool {
	for name := range replica.Finished(d.Source) {
		if _, ran := d.status.CurrentSource().Images[name]; ran {
			d.giveUp(v1alpha1.Problemf(v1alpha1.ReasonContainerFinished, "Container %s has finished", name))
			return true
		}
	}
	return false
}

func (d *decider) scheduling() {
	if d.sourceStopped() || d.sourceRestarted() || d.containerFinished() || d.agentGaveUp() || !d.replacementStands() {
		return
	}
	needs, problem := d.needs()
	if problem != nil {
		d.giveUp(problem)
		return
	}
	node := d.Replacement.Spec.NodeName
	if node == "" {
		d.awaitLiveNode(d.Cluster.Census(needs))
		return
	}

	problem = d.Cluster.Compatible(node, needs)
	switch {
	case d.misplaced():
	case problem == nil:
		d.status.TargetNode = node
		d.enter(v1alpha1.PhaseParking)
		d.sayf("Waiting for %s.", d.parked())
	case problem.Reason != v1alpha1.ReasonNodeNotCapable || d.Migration.Spec.TargetNode != "" ||
		d.late() || d.Now.Sub(d.boundAt()) >= agentStartup:
		d.giveUp(problem)
	default:
		d.await(fmt.Sprintf("the agent on the new node %s to pass its self-test", node))
	}
}

// agentStartup is how long a node that has just joined is given to prove itself.
const agentStartup = 2 * time.Minute

func (d *decider) awaitLiveNode(census preflight.Census) {
	if d.Migration.Spec.TargetNode == "" && d.Migration.DeletionTimestamp == nil {
		if shortage := census.Shortage(); shortage != nil && d.late() {
			d.giveUp(shortage)
			return
		}
		// A pod's affinity cannot change, so a node that has become fit takes a new replacement.
		if !d.late() && unschedulable(d.Replacement) != nil &&
			slices.ContainsFunc(census.Fit, func(node string) bool {
				return replica.Avoids(d.Replacement, node) && d.Placement.Barred[node] == nil
			}) {
			d.giveUp(nil)
			return
		}
	}
	d.awaitNode()
}

func (d *decider) parked() string {
	return fmt.Sprintf("the kubelet and the agent on %s to park the replacement %s", d.status.TargetNode, d.status.TargetPod)
}

func (d *decider) parking() {
	if d.sourceStopped() || d.sourceRestarted() || d.containerFinished() || !d.replacementStands() || d.agentGaveUp() {
		return
	}
	if d.cancelledOrLate(d.parked()+holdup(d.Replacement)) || d.targetLeaves() {
		return
	}
	if d.awaitsSpace() {
		return
	}
	if d.status.CurrentTarget().State != v1alpha1.TargetParked || d.addressUnseen() {
		d.sayf("Waiting for %s.", d.parked())
		return
	}
	if d.awaitsTurn() {
		return
	}
	// The old pod may be gone by the time that another replacement is needed.
	if (d.status.Sequential || d.status.Engine == v1alpha1.EngineKubelet) && d.ledger.Sequence.Template == "" {
		d.recordTemplate()
		return
	}
	d.noteSource()
	d.status.TargetIPs = podIPs(d.Replacement)
	d.ledger.ParkedRestarts = replica.Restarts(d.Replacement)
	d.enter(v1alpha1.PhaseCopying)
	if d.status.Engine == v1alpha1.EngineKubelet && !d.status.Sequential {
		// Its agent deletes the old pod, at a moment of its own choice.
		d.reserveOwner(d.status.Deadline.Add(patience))
	}
	d.sayf("Waiting for %s.", d.copied())
}

func (d *decider) copied() string {
	return fmt.Sprintf("the agents to move the pod from %s to %s", d.status.SourceNode, d.status.TargetNode)
}

func (d *decider) copying() {
	if d.resumed() {
		d.beginFinishing()
		return
	}
	d.noteSource()
	d.judgeHeldCopy()
	source := d.status.CurrentSource()
	// The kubelet engine deletes the old pod on its way to the commit, and a stored pod needs its node no more.
	mayBeGone := d.status.Engine == v1alpha1.EngineKubelet && !d.status.Sequential ||
		source.State == v1alpha1.SourceStored && d.sourceGone() && !d.deletedByOwner()
	if d.takeSalvage() || !mayBeGone && d.sourceStopped() {
		return
	}
	switch {
	case !d.replacementStands() || d.agentGaveUp():
	case source.State == v1alpha1.SourceCommitted:
		d.unanswered()
	case source.State == v1alpha1.SourceStored && d.status.Sequential:
		d.takeCheckpoint()
	case d.copyHeld():
		if !d.cancelledOrLate(d.copied()) {
			d.sayCopyHeld()
		}
	case d.targetLeaves():
	default:
		d.await(d.copied())
	}
}

// unanswered waits for the target, or for the source to ask it to abort.
func (d *decider) unanswered() {
	if d.ledger.Step != v1alpha1.StepUnanswered {
		d.step(v1alpha1.StepUnanswered)
	}
	switch {
	case d.cancelledOrLate("the agent on " + d.status.TargetNode + " to answer"):
	case d.status.CurrentSource().Withdrawn():
		d.giveUp(&d.status.CurrentSource().Problems[0])
	default:
		d.sayTargetSilent()
	}
}

// resumed does not count a lost target's report that comes after the source was told to thaw.
func (d *decider) resumed() bool {
	return d.status.CurrentSource().State == v1alpha1.SourceMoved ||
		d.status.CurrentTarget().State == v1alpha1.TargetResumed && !d.status.TargetOutOfService
}

// noteSource keeps what Finishing needs to know of the old pod, which may be gone by then.
func (d *decider) noteSource() {
	if d.Source == nil || d.holds(d.Source) {
		return
	}
	d.ledger.Owners = d.Source.OwnerReferences
	d.ledger.DeletionCost = d.Source.Annotations[corev1.PodDeletionCost]
	if d.Source.DeletionTimestamp == nil {
		d.ledger.SourceGated = v1alpha1.PodHas(d.Source, corev1.ContainersReady) && !v1alpha1.PodHas(d.Source, corev1.PodReady)
	}
	// This only ever turns true: while the pod is frozen, its agent passes its probes.
	if d.Source.DeletionTimestamp == nil && !v1alpha1.PodHas(d.Source, corev1.ContainersReady) {
		d.ledger.SourceUnready = true
	}
}

// agentGaveUp gives up, and returns true, if either agent has.
func (d *decider) agentGaveUp() bool {
	problems := d.agentProblems()
	if len(problems) > 0 {
		d.giveUp(mostTelling(problems))
	}
	return len(problems) > 0
}

func (d *decider) agentProblems() (problems []v1alpha1.Problem) {
	if source := d.status.CurrentSource(); source.State == v1alpha1.SourceUndone || source.State == v1alpha1.SourceRefused {
		problem := sourceProblems(source)[0]
		// The agent keeps the deadline too, but does not know where that came from.
		if problem.Reason == v1alpha1.ReasonDeadlineExceeded {
			problem.Message = "The pod was still being copied after " + d.allowance()
		}
		problems = append(problems, problem)
	}
	if target := d.status.CurrentTarget(); target.State == v1alpha1.TargetAborted {
		problem := target.Problem
		if problem == nil {
			problem = v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "The agent on %s aborted", d.status.TargetNode)
		}
		problems = append(problems, *problem)
	}
	return problems
}

func sourceProblems(report v1alpha1.SourceReport) []v1alpha1.Problem {
	if len(report.Problems) == 0 {
		return []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonNodeError, "The source agent reported %s and gave no cause", report.State)}
	}
	return report.Problems
}

// mostTelling returns the first problem that is not the mere echo of another.
func mostTelling(problems []v1alpha1.Problem) *v1alpha1.Problem {
	echoes := []v1alpha1.Reason{v1alpha1.ReasonTransferFailed, v1alpha1.ReasonCancelled}
	return new(slices.MinFunc(problems, func(a, b v1alpha1.Problem) int {
		return slices.Index(echoes, a.Reason) - slices.Index(echoes, b.Reason)
	}))
}
