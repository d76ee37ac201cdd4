package plan

import (
	"fmt"
	"time"

	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// quotaLag is how long a quota may go on counting the last attempt's replacement.
const quotaLag = 10 * time.Second

// retryDelay is the wait after the first fault, and a quarter of that after the second.
const retryDelay = 2 * time.Second

const maxBackOff = 5 * time.Minute

// backOff is the wait after so many failures of something that is tried for as long as it takes.
func backOff(failures int32) time.Duration {
	const lastDoubling = 8
	return min(retryDelay<<min(2*(failures-1), lastDoubling), maxBackOff)
}

// opening is what every workflow does before it has a replacement.
type opening struct {
	*move
	attempts  attempts
	outcome   outcome
	successor successor
	checks    checks
	placer    placer
	turn      turn
	deadline  deadline
	caller    caller
}

// pending makes the controller's own checks, and proposes a replacement if they pass.
func (o opening) pending() {
	if o.awaitsStart() || o.attempts.cancelledOrLate("the controller's checks") {
		return
	}
	if last := o.Survey.Moved; last != nil {
		o.outcome.fail(*last.Whereabouts(o.Migration.Spec.PodName))
		return
	} else if o.Source == nil && o.status.SourcePodUID == "" {
		o.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotFound, "There is no pod %s in namespace %s", o.Migration.Spec.PodName, o.Migration.Namespace))
		return
	}
	if o.Migration.Spec.AfterDeletion {
		o.successor.find()
		return
	}
	// A retry must not pass off a program that has restarted as the one that was to move.
	if o.status.SourcePodUID != "" && (o.attempts.sourceStopped() || o.live() && o.attempts.sourceRestarted()) {
		return
	}
	// Without a wait, a fault of one second would use up every attempt.
	if o.live() && !o.waited(time.Duration(o.ledger.Faults*o.ledger.Faults)*retryDelay) {
		o.sayf("Waiting a moment before attempt %d.", o.status.Attempt)
		return
	}
	if o.Migration.StandsBy() && o.attempts.stoppedBy(o.unasked()) {
		return
	} else if o.Survey.Rival != "" && o.Migration.StandsBy() {
		o.sayf("Waiting for PodMigration %s to end.", o.Survey.Rival)
		return
	} else if o.Survey.Rival != "" {
		o.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "PodMigration %s is moving pod %s", o.Survey.Rival, o.Source.Name))
		return
	}
	// Connections may still come through that pod's address, which forwards only to this one's.
	if o.Survey.Forerunner != "" && !o.Migration.Spec.DryRun {
		o.sayf("Waiting for the old pod of PodMigration %s to end.", o.Survey.Forerunner)
		return
	}
	if first := o.Survey.First; first != nil {
		o.ledger.Rename.To, o.ledger.Cramped = first.Spec.PodName, first.Status.Ledger.Cramped
	}
	o.ledger.SingleNodeVolume, o.ledger.LeaderGroup = o.checks.hasSingleNodeVolume(), o.Source.Labels[v1alpha1.LabelLeaderGroup]
	o.ledger.Sequence = o.checks.sequence()
	o.status.Sequential = o.ledger.Sequence.Why != ""
	if problems := o.checks.objections(); len(problems) > 0 {
		o.attempts.conclude(problems...)
		return
	}
	if o.Standby != nil && o.caller.meetStandby() {
		return
	}
	o.status.Standby = ""
	o.placer.build(Propose)
}

// awaitsStart reports whether the first attempt waits for the pod's containers, or has failed for them.
func (o opening) awaitsStart() bool {
	if o.Source == nil || o.status.SourcePodUID != "" || o.Migration.Spec.DryRun || o.cancelled() || o.Survey.Rival != "" {
		return false
	}
	state := preflight.Starting(o.Source)
	if state != "" && o.late() {
		o.outcome.fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "After %s, pod %s %s", o.allowance(), o.Source.Name, state))
	} else if state != "" {
		o.sayf("Waiting for pod %s, which %s.", o.Source.Name, state)
	}
	return state != ""
}

func (o opening) beginAttempt() {
	o.status.SourceNode, o.status.SourcePodUID = o.Source.Spec.NodeName, o.Source.UID
	o.ledger.Priority = ptr.Deref(o.Source.Spec.Priority, 0)
	switch {
	case o.live():
		o.ledger.Restarts = replacement.Restarts(o.Source)
		o.status.SourceIPs = podIPs(o.Source)
		o.enter(v1alpha1.PhasePreflight)
		o.sayf("Waiting for %s.", o.inspection())
	case o.Migration.Spec.DryRun:
		o.checks.forecast()
	default:
		o.enter(v1alpha1.PhaseQueued)
		o.sayf("Asking for its turn.")
	}
}

// queued judges the pod and the nodes anew each time, since the wait may be long.
func (o opening) queued() {
	switch target := o.Migration.Spec.TargetNode; {
	case target != "" && o.attempts.stoppedBy(o.Cluster.Target(target, o.status.SourceNode)):
	case o.live():
		o.preflight()
	case !o.attempts.sourceStopped():
		o.replaceInTurn(v1alpha1.PhaseHandingOff)
	}
}

// replaceInTurn names the replacement, and enters the phase that creates it, once the attempt has its turn.
func (o opening) replaceInTurn(phase v1alpha1.Phase) {
	if o.turn.mayBegin() {
		o.status.TargetPod = replacement.Name(o.Migration, o.Source)
		if o.enter(phase); o.stores() {
			o.sayf("Setting up the snapshot.")
		} else {
			o.sayf("Creating the replacement %s.", o.status.TargetPod)
		}
	}
}

func (o opening) preflight() {
	if o.attempts.sourceStopped() || o.attempts.sourceRestarted() || o.status.Phase == v1alpha1.PhasePreflight && o.attempts.cancelledOrLate(o.inspection()) {
		return
	}
	report := o.status.CurrentSource()
	switch report.State {
	case v1alpha1.SourceChecked:
	case v1alpha1.SourceRefused, v1alpha1.SourceUndone:
		o.deadline.leaveQueue()
		problems := sourceProblems(report)
		if o.status.Attempt > 1 && problems[0].Reason == v1alpha1.ReasonPodNotRunning {
			problems = []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "The pod has stopped since the last attempt: %s", problems[0].Message)}
		}
		o.attempts.conclude(problems...)
		return
	default:
		o.attempts.await(o.inspection())
		return
	}

	if o.attempts.containerFinished() {
		return
	}
	o.status.Engine, o.ledger.Addresses, o.ledger.APIClient = report.Engine, report.Addresses, o.ledger.APIClient || report.APIClient
	if o.status.ViaInterim() && o.againstInterim() != "" {
		o.status.Sequential, o.ledger.Sequence = true, o.checks.sequence()
	} else if report.Addresses.Pinned && !o.status.Sequential {
		o.status.Sequential, o.ledger.Sequence.Why = true, sameAddress
	}
	if _, owner := preflight.Controller(o.Source.OwnerReferences); owner == preflight.KindJob && report.Engine.OnStockRuntime() && !o.status.Sequential {
		o.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime,
			"A pod on the stock runtime is deleted before the commit, which its Job would count as a failure"))
		return
	}
	if o.Migration.StandsBy() && report.Engine.OnStockRuntime() {
		o.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime, "A pod on the stock runtime cannot have a standby"))
		return
	}
	if o.attempts.stoppedBy(o.checks.nodeObjection()) {
		return
	}
	if o.Migration.Spec.DryRun {
		o.checks.forecast()
	} else if o.stores() {
		o.replaceInTurn(v1alpha1.PhasePreparing)
	} else {
		o.replaceInTurn(v1alpha1.PhaseScheduling)
	}
}

func (o opening) inspection() string {
	if o.status.CurrentSource().Queued {
		return fmt.Sprintf("the agent on %s to inspect the pod, after those that are ahead of it", o.status.SourceNode)
	}
	return fmt.Sprintf("the agent on %s to inspect the pod", o.status.SourceNode)
}
