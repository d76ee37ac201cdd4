package plan

import (
	"cmp"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// endpointLag is the time given to the nodes' proxies to drop an endpoint. No
// API tells when they all have.
const endpointLag = 2 * time.Second

func (d *decider) beginFinishing() {
	d.noteSource()
	d.ledger.Cause, d.ledger.UndoneFrom = nil, ""
	if d.live() {
		d.status.Reason = ""
		d.notePause()
	}
	d.enter(v1alpha1.PhaseFinishing)
	d.step(v1alpha1.StepOpening)
	d.sayf("Switching to %s on %s.", d.status.TargetPod, d.status.TargetNode)
}

func (d *decider) notePause() {
	d.status.FrozenMilliseconds = cmp.Or(d.status.CurrentSource().FrozenMilliseconds, d.status.CurrentTarget().FrozenMilliseconds)
}

// finishing cannot be cancelled. Each of its steps has a deadline of its own.
func (d *decider) finishing() {
	if d.live() {
		d.notePause()
	} else if problem := d.lostBeforeRetiring(); problem != nil {
		d.giveUp(problem)
		return
	}
	switch d.ledger.Step {
	case v1alpha1.StepOpening:
		d.opening()
	case v1alpha1.StepAdopting:
		d.adopting()
	case v1alpha1.StepLeaving:
		d.leaving()
	case v1alpha1.StepRetiring:
		d.retiring()
	case v1alpha1.StepStarting:
		d.starting()
	default:
		d.cleaning()
	}
}

// lostBeforeRetiring returns a problem if a handoff lost its replacement while the old pod can still serve on.
func (d *decider) lostBeforeRetiring() *v1alpha1.Problem {
	if fate(d.Source) != "" || (d.Replacement != nil && d.Replacement.Status.Phase == corev1.PodSucceeded && !deleted(d.Replacement)) {
		return nil
	}
	if problem := d.replacementProblem(); problem != nil {
		return problem
	}
	if d.ledger.Order == v1alpha1.OrderHook && d.peerDied() {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended after the handoff", d.status.TargetPod)
	}
	return nil
}

func (d *decider) opening() {
	pod := d.Replacement
	gated := d.live() || d.ledger.Order == v1alpha1.OrderHook
	unready := d.live() && d.ledger.SourceUnready
	switch {
	case deleted(pod) || d.Cluster.OutOfService(d.status.TargetNode):
		d.ledger.Cause = v1alpha1.Problemf(v1alpha1.ReasonTargetLost, "The pod resumed as %s on %s, which was then deleted or declared out of service", d.status.TargetPod, d.status.TargetNode)
		d.step(v1alpha1.StepRetiring)
	case !gated || ended(pod):
		d.beginAdopting()
	case v1alpha1.PodHas(pod, v1alpha1.ReadinessGate):
		if unready || d.serves(pod) || d.waited(d.readinessPatience()) {
			d.beginAdopting()
		} else {
			d.sayf("Waiting for %s to be ready on %s.", pod.Name, d.status.TargetNode)
		}
	case unready && !probesFailed(pod, d.ledger.Since.Time) && !d.waited(probeTime(&pod.Spec)):
		d.sayf("The pod was not ready when it moved. Waiting for the readiness probes of %s.", pod.Name)
	default:
		d.action = OpenGate
	}
}

// probesFailed reports whether the containers turned unready after the given
// time. Unreadiness from before may be a parked pod's, about to turn ready.
func probesFailed(pod *corev1.Pod, since time.Time) bool {
	ready := v1alpha1.PodCondition(pod, corev1.ContainersReady)
	return ready != nil && ready.Status == corev1.ConditionFalse && ready.LastTransitionTime.After(since)
}

// probeTime is how long readiness probes need to overturn the answers given for a parked pod.
func probeTime(spec *corev1.PodSpec) time.Duration {
	var seconds int64
	for _, container := range replica.LongRunning(spec) {
		if probe := container.ReadinessProbe; probe != nil {
			seconds = max(seconds, int64(probe.FailureThreshold+1)*int64(max(probe.PeriodSeconds, probe.TimeoutSeconds))+int64(probe.TimeoutSeconds))
		}
	}
	return time.Duration(seconds) * time.Second
}

func (d *decider) beginAdopting() {
	d.step(v1alpha1.StepAdopting)
	if !d.status.Sequential {
		d.reserveOwner(d.Now.Add(patience))
	}
}

func (d *decider) adopting() {
	switch {
	case d.holds(d.Replacement) && !deleted(d.Replacement):
		// Without the reservation the owner may start a spare, which is the lesser evil.
		if !d.Unreserved || d.waited(reservationPatience) {
			d.action = SwapOwners
		}
		return
	case d.holds(d.Replacement) || d.Replacement == nil:
		d.step(v1alpha1.StepOpening) // It finds the replacement lost.
	case d.live() || d.ledger.Order == v1alpha1.OrderStopFirst || fate(d.Source) != "":
		d.step(v1alpha1.StepRetiring)
	default:
		d.action = FindServices
	}
	d.releaseReservation()
}

// Leave returns the next move once FindServices has found the labels to take off the old pod.
func Leave(world World, labels map[string]string) Decision {
	d := newDecider(world)
	d.ledger.Labels = labels
	d.step(v1alpha1.StepLeaving)
	if len(labels) == 0 {
		d.step(v1alpha1.StepRetiring)
	}
	return d.decision()
}

func (d *decider) leaving() {
	if fate(d.Source) != "" || d.waited(2*endpointLag) && !d.labelled() {
		d.step(v1alpha1.StepRetiring)
		return
	}
	d.sayf("Waiting for the old pod %s to leave its Services.", d.Source.Name)
	// The proxies learn of the new endpoint first, and later forget the old one.
	if d.labelled() && d.waited(endpointLag) {
		d.action = LeaveServices
	}
}

func (d *decider) labelled() bool {
	for key := range d.ledger.Labels {
		if metav1.HasLabel(d.Source.ObjectMeta, key) {
			return true
		}
	}
	return false
}

func (d *decider) retiring() {
	stopFirst := d.ledger.Order == v1alpha1.OrderStopFirst
	switch pod := d.Source; {
	case !deleted(pod):
		d.action = DeleteSource
	case pod == nil && (stopFirst || d.ledger.Order == v1alpha1.OrderRecreate), stopFirst && ended(pod):
		d.step(v1alpha1.StepStarting)
	case stopFirst && d.Now.After(pod.DeletionTimestamp.Add(patience)):
		// No bound: a node that does not answer may still be running the pod.
		d.sayf("Waiting for the old pod %s to stop. %s", pod.Name, ifOffForGood(pod.Spec.NodeName))
	case pod == nil || d.Now.After(pod.DeletionTimestamp.Add(patience)) || d.live() && d.waited(2*patience):
		d.step(v1alpha1.StepCleaning)
	default:
		d.sayf("Waiting for the old pod %s to end on %s.", pod.Name, pod.Spec.NodeName)
	}
}

// starting runs a replacement that has to stay whatever becomes of it, as the old pod is gone.
func (d *decider) starting() {
	pod := d.Replacement
	if pod != nil && pod.Spec.NodeName != "" {
		d.status.TargetNode = pod.Spec.NodeName
	}
	if !deleted(pod) && d.ledger.Order == v1alpha1.OrderStopFirst && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationStart) {
		d.action = StartReplacement
		return
	}
	switch problem := d.replacementProblem(); {
	case pod != nil && (d.serves(pod) || pod.Status.Phase == corev1.PodSucceeded):
	case problem != nil:
		d.ledger.Cause = v1alpha1.Problemf(problem.Reason, "The old pod has stopped. %s", problem.Message)
	case d.waited(d.timeout()):
		d.ledger.Cause = v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The old pod has stopped. The replacement %s is kept, but was not ready within %d seconds%s",
			pod.Name, d.Migration.Spec.TimeoutSeconds, holdup(pod))
	default:
		d.sayf("Waiting for %s to be ready on %s.", pod.Name, d.status.TargetNode)
		return
	}
	d.step(v1alpha1.StepCleaning)
}

func (d *decider) cleaning() {
	switch pod := d.Replacement; {
	case d.Source != nil && ended(d.Source) && !d.waited(patience):
		d.sayf("Waiting for the old pod %s to be removed.", d.Source.Name)
	case d.untidyAgents() != "" && !d.waited(patience):
		d.sayf("Waiting for %s.", d.untidyAgents())
	case !deleted(pod) && (metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationAwaitRestore) ||
		pod.Annotations[corev1.PodDeletionCost] == replica.HighestDeletionCost && d.ledger.DeletionCost != replica.HighestDeletionCost):
		d.action = TidyReplacement
	case d.sequenceFailure() != nil:
		d.fail(*d.sequenceFailure())
	case d.ledger.Cause != nil:
		d.fail(*d.ledger.Cause)
	case d.lostOnArrival() != nil:
		d.fail(*d.lostOnArrival())
	default:
		d.succeed()
		if d.arrivalUnconfirmed() {
			d.status.Message += " The agent on " + d.status.TargetNode + " has not confirmed that all its memory is loaded."
		}
		if d.Source != nil {
			d.status.Message += " The old pod " + d.Source.Name + " is still terminating on " + d.status.SourceNode + "."
		}
	}
}
