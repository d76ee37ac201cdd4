package plan

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// endpointLag is the time given to the nodes' proxies to drop an endpoint. No
// API tells when they all have.
const endpointLag = 2 * time.Second

// finishing puts the replacement in the old pod's place.
type finishing struct {
	*move
	attempts   attempts
	arrival    arrival
	outcome    outcome
	retirement retirement
	interim    interim
}

func (f finishing) begin() {
	f.noteSource()
	f.ledger.Cause, f.ledger.UndoneFrom = nil, ""
	if f.live() {
		f.status.Reason = ""
		f.notePause()
	}
	f.enter(v1alpha1.PhaseFinishing)
	f.step(v1alpha1.StepOpening)
	f.sayf("Switching to %s on %s.", f.status.TargetPod, f.status.TargetNode)
}

func (f finishing) notePause() {
	f.status.FrozenMilliseconds = max(f.firstPause(), f.ledger.Rename.FrozenMilliseconds)
}

// proceed cannot be cancelled. Each of its steps has a deadline of its own.
func (f finishing) proceed() {
	if f.live() {
		f.notePause()
	} else if f.attempts.stoppedBy(f.lostBeforeRetiring()) {
		return
	}
	switch f.ledger.Step {
	case v1alpha1.StepOpening:
		f.open()
	case v1alpha1.StepAdopting:
		f.adopting()
	case v1alpha1.StepLeaving:
		f.leaving()
	case v1alpha1.StepRetiring:
		f.retiring()
	case v1alpha1.StepRenaming:
		f.interim.rename()
	case v1alpha1.StepStarting:
		f.starting()
	default:
		f.cleaning()
	}
}

// lostBeforeRetiring returns a problem if a handoff lost its replacement while the old pod can still serve on.
func (f finishing) lostBeforeRetiring() *v1alpha1.Problem {
	if fate(f.Source) != "" || (f.Replacement != nil && f.Replacement.Status.Phase == corev1.PodSucceeded && !deleted(f.Replacement)) {
		return nil
	}
	if problem := f.replacementProblem(); problem != nil {
		return problem
	}
	if f.ledger.Order == v1alpha1.OrderHook && f.peerDied() {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended after the handoff", f.status.TargetPod)
	}
	return nil
}

func (f finishing) open() {
	pod := f.Replacement
	gated := f.live() || f.ledger.Order == v1alpha1.OrderHook
	unready := f.live() && f.ledger.SourceUnready
	switch {
	case deleted(pod) || f.Cluster.OutOfService(f.status.TargetNode):
		f.ledger.Cause = f.arrival.targetLost()
		f.step(v1alpha1.StepRetiring)
	case !gated || preflight.Finished(pod):
		f.beginAdopting()
	case v1alpha1.PodHas(pod, v1alpha1.ReadinessGate):
		if unready || f.serves(pod) || f.waited(f.readinessPatience()) {
			f.beginAdopting()
		} else {
			f.sayf("Waiting for %s to be ready on %s.", pod.Name, f.status.TargetNode)
		}
	case unready && !probesFailed(pod, f.ledger.Since.Time) && !f.waited(probeTime(&pod.Spec)):
		f.sayf("The pod was not ready when it moved. Waiting for the readiness probes of %s.", pod.Name)
	default:
		f.action = OpenGate
	}
}

// readinessPatience is how long the old address forwards to a replacement that is not ready.
// Another controller's readiness gate, such as a load balancer's, can take minutes.
func (f finishing) readinessPatience() time.Duration {
	if slices.ContainsFunc(f.Replacement.Spec.ReadinessGates, func(gate corev1.PodReadinessGate) bool { return gate.ConditionType != v1alpha1.ReadinessGate }) {
		return max(patience, f.timeout())
	}
	return patience
}

func (f finishing) beginAdopting() {
	f.step(v1alpha1.StepAdopting)
	if !f.status.Sequential {
		f.reserveOwner(f.Now.Add(patience))
	}
}

func (f finishing) adopting() {
	switch {
	case f.awaitsName() && !deleted(f.Replacement):
		f.action = Lodge
		return
	case f.holds(f.Replacement) && !deleted(f.Replacement):
		// Without the reservation the owner may start a spare, which is the lesser evil.
		if !f.Unreserved || f.waited(reservationPatience) {
			f.action = SwapOwners
		}
		return
	case f.holds(f.Replacement) || f.Replacement == nil:
		f.step(v1alpha1.StepOpening) // It finds the replacement lost.
	case f.live() || f.ledger.Order == v1alpha1.OrderStopFirst || fate(f.Source) != "":
		f.step(v1alpha1.StepRetiring)
	default:
		f.action = FindServices
	}
	f.releaseReservation()
}

func (f finishing) leaving() {
	if fate(f.Source) != "" || f.waited(2*endpointLag) && !f.labelled() {
		f.step(v1alpha1.StepRetiring)
		return
	}
	f.sayf("Waiting for the old pod %s to leave its Services.", f.Source.Name)
	// The proxies learn of the new endpoint first, and later forget the old one.
	if f.labelled() && f.waited(endpointLag) {
		f.action = LeaveServices
	}
}

func (f finishing) labelled() bool {
	for key := range f.ledger.Labels {
		if metav1.HasLabel(f.Source.ObjectMeta, key) {
			return true
		}
	}
	return false
}

func (f finishing) retiring() {
	stopFirst := f.ledger.Order == v1alpha1.OrderStopFirst
	switch pod := f.Source; {
	case !deleted(pod):
		f.action = DeleteSource
	case f.awaitsName():
		f.interim.vacate()
	case (pod != nil || f.Renaming.underWay()) && f.retirement.mayBegin():
		f.retirement.begin()
	case pod == nil && (stopFirst || f.ledger.Order == v1alpha1.OrderRecreate), stopFirst && preflight.Finished(pod):
		f.step(v1alpha1.StepStarting)
	case stopFirst && f.Now.After(pod.DeletionTimestamp.Add(patience)):
		// No bound: a node that does not answer may still be running the pod.
		f.sayf("Waiting for the old pod %s to stop. %s", pod.Name, ifOffForGood(pod.Spec.NodeName))
	case pod == nil || f.Now.After(pod.DeletionTimestamp.Add(patience)) || f.live() && f.waited(2*patience):
		f.step(v1alpha1.StepCleaning)
	default:
		f.sayf("Waiting for the old pod %s to end on %s.", pod.Name, pod.Spec.NodeName)
	}
}

// starting runs a replacement that has to stay whatever becomes of it, as the old pod is gone.
func (f finishing) starting() {
	pod := f.Replacement
	if pod != nil && pod.Spec.NodeName != "" {
		f.status.TargetNode = pod.Spec.NodeName
	}
	if !deleted(pod) && f.ledger.Order == v1alpha1.OrderStopFirst && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationStart) {
		f.action = StartReplacement
		return
	}
	switch problem := f.replacementProblem(); {
	case pod != nil && (f.serves(pod) || pod.Status.Phase == corev1.PodSucceeded):
	case problem != nil:
		f.ledger.Cause = v1alpha1.Problemf(problem.Reason, "The old pod has stopped. %s", problem.Message)
	case f.waited(f.timeout()):
		f.ledger.Cause = v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The old pod has stopped. The replacement %s is kept, but was not ready within %d seconds%s",
			pod.Name, f.Migration.Spec.TimeoutSeconds, holdup(pod))
	default:
		f.sayf("Waiting for %s to be ready on %s.", pod.Name, f.status.TargetNode)
		return
	}
	f.step(v1alpha1.StepCleaning)
}

func (f finishing) cleaning() {
	switch failure := cmp.Or(f.arrival.sequenceFailure(), f.ledger.Cause, f.arrival.loss(), f.arrival.doubt()); {
	case f.Source != nil && preflight.Finished(f.Source) && !f.waited(patience):
		f.sayf("Waiting for the old pod %s to be removed.", f.Source.Name)
	case f.untidyAgents() != "" && !f.waited(f.arrival.patience()):
		f.sayf("Waiting for %s.", f.untidyAgents())
	case f.Renaming.underWay() && !f.waited(2*patience):
		f.sayf("Waiting for the interim pod to end.")
	case f.awaitsRestore() || f.shieldedFromScaleDown():
		f.action = TidyReplacement
	case failure != nil:
		f.outcome.fail(*failure)
	default:
		f.outcome.succeed()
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
	for _, container := range replacement.LongRunning(spec) {
		if probe := container.ReadinessProbe; probe != nil {
			seconds = max(seconds, int64(probe.FailureThreshold+1)*int64(max(probe.PeriodSeconds, probe.TimeoutSeconds))+int64(probe.TimeoutSeconds))
		}
	}
	return time.Duration(seconds) * time.Second
}
