package plan

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// endpointLag is the time given to the nodes' proxies to drop an endpoint. No
// API tells when they all have.
const endpointLag = 2 * time.Second

// finishing puts the replacement in the old pod's place.
type finishing struct {
	*steps.Move
	attempts   steps.Attempts
	arrival    steps.Arrival
	outcome    steps.Outcome
	retirement retirement
	interim    interim
}

func (f finishing) begin() {
	f.NoteSource()
	f.Ledger.Cause, f.Ledger.UndoneFrom = nil, ""
	if f.Live() {
		f.Status.Reason = ""
		f.notePause()
	}
	f.Enter(v1alpha1.PhaseFinishing)
	f.Step(v1alpha1.StepOpening)
	f.Sayf("Switching to %s on %s.", f.Status.TargetPod, f.Status.TargetNode)
}

func (f finishing) notePause() {
	f.Status.FrozenMilliseconds = max(f.FirstPause(), f.Ledger.Rename.FrozenMilliseconds)
}

// proceed cannot be cancelled. Each of its steps has a deadline of its own.
func (f finishing) proceed() {
	if f.Live() {
		f.notePause()
	} else if f.attempts.StoppedBy(f.lostBeforeRetiring()) {
		return
	}
	switch f.Ledger.Step {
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
	if observed.Fate(f.Source) != "" || (f.Replacement != nil && f.Replacement.Status.Phase == corev1.PodSucceeded && !observed.Deleted(f.Replacement)) {
		return nil
	}
	if problem := f.ReplacementProblem(); problem != nil {
		return problem
	}
	if f.Ledger.Order == v1alpha1.OrderHook && f.PeerDied() {
		return v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "A container of the replacement %s ended after the handoff", f.Status.TargetPod)
	}
	return nil
}

func (f finishing) open() {
	pod := f.Replacement
	gated := f.Live() || f.Ledger.Order == v1alpha1.OrderHook
	unready := f.Live() && f.Ledger.SourceUnready
	switch {
	case observed.Deleted(pod) || f.Cluster.OutOfService(f.Status.TargetNode):
		f.Ledger.Cause = f.arrival.TargetLost()
		f.Step(v1alpha1.StepRetiring)
	case !gated || preflight.Finished(pod):
		f.beginAdopting()
	case v1alpha1.PodHas(pod, v1alpha1.ReadinessGate):
		if unready || f.Serves(pod) || f.Waited(f.readinessPatience()) {
			f.beginAdopting()
		} else {
			f.Sayf("Waiting for %s to be ready on %s.", pod.Name, f.Status.TargetNode)
		}
	case unready && !probesFailed(pod, f.Ledger.Since.Time) && !f.Waited(probeTime(&pod.Spec)):
		f.Sayf("The pod was not ready when it moved. Waiting for the readiness probes of %s.", pod.Name)
	default:
		f.Action = action.OpenGate
	}
}

// readinessPatience is how long the old address forwards to a replacement that is not ready.
// Another controller's readiness gate, such as a load balancer's, can take minutes.
func (f finishing) readinessPatience() time.Duration {
	if slices.ContainsFunc(f.Replacement.Spec.ReadinessGates, func(gate corev1.PodReadinessGate) bool { return gate.ConditionType != v1alpha1.ReadinessGate }) {
		return max(steps.Patience, f.Timeout())
	}
	return steps.Patience
}

func (f finishing) beginAdopting() {
	f.Step(v1alpha1.StepAdopting)
	if !f.Status.Sequential {
		f.ReserveOwner(f.Now.Add(steps.Patience))
	}
}

func (f finishing) adopting() {
	switch {
	case f.AwaitsName() && !observed.Deleted(f.Replacement):
		f.Action = action.Lodge
		return
	case f.Holds(f.Replacement) && !observed.Deleted(f.Replacement):
		// Without the reservation the owner may start a spare, which is the lesser evil.
		if !f.Unreserved || f.Waited(steps.ReservationPatience) {
			f.Action = action.SwapOwners
		}
		return
	case f.Holds(f.Replacement) || f.Replacement == nil:
		f.Step(v1alpha1.StepOpening) // It finds the replacement lost.
	case f.Live() || f.Ledger.Order == v1alpha1.OrderStopFirst || observed.Fate(f.Source) != "":
		f.Step(v1alpha1.StepRetiring)
	default:
		f.Action = action.FindServices
	}
	f.ReleaseReservation()
}

func (f finishing) leaving() {
	if observed.Fate(f.Source) != "" || f.Waited(endpointLag) && !f.labelled() {
		f.Step(v1alpha1.StepRetiring)
		return
	}
	f.Sayf("Waiting for the old pod %s to leave its Services.", f.Source.Name)
	// The proxies learn of the new endpoint first, and later forget the old one.
	if f.labelled() && f.Waited(endpointLag) {
		f.Action = action.LeaveServices
	}
}

func (f finishing) labelled() bool {
	for key := range f.Ledger.Labels {
		if metav1.HasLabel(f.Source.ObjectMeta, key) {
			return true
		}
	}
	return false
}

func (f finishing) retiring() {
	stopFirst := f.Ledger.Order == v1alpha1.OrderStopFirst
	switch pod := f.Source; {
	case !observed.Deleted(pod):
		f.Action = action.DeleteSource
	case f.AwaitsName():
		f.interim.vacate()
	case (pod != nil || f.Renaming.UnderWay()) && f.retirement.mayBegin():
		f.retirement.begin()
	case pod == nil && (stopFirst || f.Ledger.Order == v1alpha1.OrderRecreate), stopFirst && preflight.Finished(pod):
		f.Step(v1alpha1.StepStarting)
	case stopFirst && f.Now.After(pod.DeletionTimestamp.Add(steps.Patience)):
		// No bound: a node that does not answer may still be running the pod.
		f.Sayf("Waiting for the old pod %s to stop. %s", pod.Name, ifOffForGood(pod.Spec.NodeName))
	case pod == nil || f.Now.After(pod.DeletionTimestamp.Add(steps.Patience)) || f.Live() && f.Waited(2*steps.Patience):
		f.Step(v1alpha1.StepCleaning)
	default:
		f.Sayf("Waiting for the old pod %s to end on %s.", pod.Name, pod.Spec.NodeName)
	}
}

// starting runs a replacement that has to stay whatever becomes of it, as the old pod is gone.
func (f finishing) starting() {
	pod := f.Replacement
	if pod != nil && pod.Spec.NodeName != "" {
		f.Status.TargetNode = pod.Spec.NodeName
	}
	if !observed.Deleted(pod) && f.Ledger.Order == v1alpha1.OrderStopFirst && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationStart) {
		f.Action = action.StartReplacement
		return
	}
	switch problem := f.ReplacementProblem(); {
	case pod != nil && (f.Serves(pod) || pod.Status.Phase == corev1.PodSucceeded):
	case problem != nil:
		f.Ledger.Cause = v1alpha1.Problemf(problem.Reason, "The old pod has stopped. %s", problem.Message)
	case f.Waited(f.Timeout()):
		f.Ledger.Cause = v1alpha1.Problemf(v1alpha1.ReasonReplacementNotReady, "The old pod has stopped. The replacement %s is kept, but was not ready within %d seconds%s",
			pod.Name, f.Migration.Spec.TimeoutSeconds, observed.Holdup(pod))
	default:
		f.Sayf("Waiting for %s to be ready on %s.", pod.Name, f.Status.TargetNode)
		return
	}
	f.Step(v1alpha1.StepCleaning)
}

func (f finishing) cleaning() {
	switch failure := cmp.Or(f.arrival.SequenceFailure(), f.Ledger.Cause, f.arrival.Loss(), f.arrival.Doubt()); {
	case f.Source != nil && preflight.Finished(f.Source) && !f.Waited(steps.Patience):
		f.Sayf("Waiting for the old pod %s to be removed.", f.Source.Name)
	case f.UntidyAgents() != "" && !f.Waited(f.arrival.Patience()):
		f.Sayf("Waiting for %s.", f.UntidyAgents())
	case f.Renaming.UnderWay() && !f.Waited(2*steps.Patience):
		f.Sayf("Waiting for the interim pod to end.")
	case f.AwaitsRestore() || f.ShieldedFromScaleDown():
		f.Action = action.TidyReplacement
	case failure != nil:
		f.outcome.Fail(*failure)
	default:
		f.outcome.Succeed()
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
