package plan

import (
	"fmt"
	"time"

	"k8s.io/utils/ptr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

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
	*steps.Move
	attempts  steps.Attempts
	outcome   steps.Outcome
	successor successor
	checks    steps.Checks
	placer    steps.Placer
	turn      steps.Turn
	deadline  steps.Deadline
	caller    caller
}

// pending makes the controller's own checks, and proposes a replacement if they pass.
func (o opening) pending() {
	if o.awaitsStart() || o.attempts.CancelledOrLate("the controller's checks") {
		return
	}
	if last := o.Survey.Moved; last != nil {
		o.outcome.Fail(*last.Whereabouts(o.Migration.Spec.PodName))
		return
	} else if o.Source == nil && o.Status.SourcePodUID == "" {
		o.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotFound, "There is no pod %s in namespace %s", o.Migration.Spec.PodName, o.Migration.Namespace))
		return
	}
	if o.Migration.Spec.AfterDeletion {
		o.successor.find()
		return
	}
	// A retry must not pass off a program that has restarted as the one that was to move.
	if o.Status.SourcePodUID != "" && (o.attempts.SourceStopped() || o.Live() && o.attempts.SourceRestarted()) {
		return
	}
	// Without a wait, a fault of one second would use up every attempt.
	if o.Live() && !o.Waited(time.Duration(o.Ledger.Faults*o.Ledger.Faults)*retryDelay) {
		o.Sayf("Waiting a moment before attempt %d.", o.Status.Attempt)
		return
	}
	if o.Migration.StandsBy() && o.attempts.StoppedBy(o.Unasked()) {
		return
	} else if o.Survey.Rival != "" && o.Migration.StandsBy() {
		o.Sayf("Waiting for PodMigration %s to end.", o.Survey.Rival)
		return
	} else if o.Survey.Rival != "" {
		o.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonAlreadyMigrating, "PodMigration %s is moving pod %s", o.Survey.Rival, o.Source.Name))
		return
	}
	// Connections may still come through that pod's address, which forwards only to this one's.
	if o.Survey.Forerunner != "" && !o.Migration.Spec.DryRun {
		o.Sayf("Waiting for the old pod of PodMigration %s to end.", o.Survey.Forerunner)
		return
	}
	if first := o.Survey.First; first != nil {
		o.Ledger.Rename.To, o.Ledger.Cramped = first.Spec.PodName, first.Status.Ledger.Cramped
	}
	o.Ledger.SingleNodeVolume, o.Ledger.LeaderGroup = o.checks.HasSingleNodeVolume(), o.Source.Labels[v1alpha1.LabelLeaderGroup]
	o.Ledger.Disks, o.Ledger.Sequence = o.Cluster.Attachments.Disks(o.Source, o.Survey.Volumes), o.checks.Sequence()
	o.Status.Sequential = o.Ledger.Sequence.Why != ""
	if problems := o.checks.Objections(); len(problems) > 0 {
		o.attempts.Conclude(problems...)
		return
	}
	if o.Standby != nil && o.caller.meetStandby() {
		return
	}
	o.Status.Standby = ""
	o.placer.Build(action.Propose)
}

// awaitsStart reports whether the first attempt waits for the pod's containers, or has failed for them.
func (o opening) awaitsStart() bool {
	if o.Source == nil || o.Status.SourcePodUID != "" || o.Migration.Spec.DryRun || o.Cancelled() || o.Survey.Rival != "" {
		return false
	}
	state := preflight.Starting(o.Source)
	if state != "" && o.Late() {
		o.outcome.Fail(*v1alpha1.Problemf(v1alpha1.ReasonPodNotRunning, "After %s, pod %s %s", o.Allowance(), o.Source.Name, state))
	} else if state != "" {
		o.Sayf("Waiting for pod %s, which %s.", o.Source.Name, state)
	}
	return state != ""
}

func (o opening) beginAttempt() {
	o.Status.SourceNode, o.Status.SourcePodUID = o.Source.Spec.NodeName, o.Source.UID
	o.Ledger.Priority = ptr.Deref(o.Source.Spec.Priority, 0)
	switch {
	case o.Live():
		o.Ledger.Restarts = replacement.Restarts(o.Source)
		o.Status.SourceIPs = observed.PodIPs(o.Source)
		o.Enter(v1alpha1.PhasePreflight)
		o.Sayf("Waiting for %s.", o.inspection())
	case o.Migration.Spec.DryRun:
		o.checks.Forecast()
	default:
		o.Enter(v1alpha1.PhaseQueued)
		o.Sayf("Asking for its turn.")
	}
}

// queued judges the pod and the nodes anew each time, since the wait may be long.
func (o opening) queued() {
	switch target := o.Migration.Spec.TargetNode; {
	case target != "" && o.attempts.StoppedBy(o.Cluster.Target(target, o.Status.SourceNode)):
	case o.Live():
		o.preflight()
	case !o.attempts.SourceStopped():
		o.replaceInTurn(v1alpha1.PhaseHandingOff)
	}
}

// replaceInTurn names the replacement, and enters the phase that creates it, once the attempt has its turn.
func (o opening) replaceInTurn(phase v1alpha1.Phase) {
	if o.turn.MayBegin() {
		o.Status.TargetPod = replacement.Name(o.Migration, o.Source)
		if o.Enter(phase); o.Stores() {
			o.Sayf("Setting up the snapshot.")
		} else {
			o.Sayf("Creating the replacement %s.", o.Status.TargetPod)
		}
	}
}

func (o opening) preflight() {
	if o.attempts.SourceStopped() || o.attempts.SourceRestarted() || o.Status.Phase == v1alpha1.PhasePreflight && o.attempts.CancelledOrLate(o.inspection()) {
		return
	}
	report := o.Status.CurrentSource()
	switch report.State {
	case v1alpha1.SourceChecked:
	case v1alpha1.SourceRefused, v1alpha1.SourceUndone:
		o.deadline.LeaveQueue()
		problems := observed.SourceProblems(report)
		if o.Status.Attempt > 1 && problems[0].Reason == v1alpha1.ReasonPodNotRunning {
			problems = []v1alpha1.Problem{*v1alpha1.Problemf(v1alpha1.ReasonPodStopped, "The pod has stopped since the last attempt: %s", problems[0].Message)}
		}
		o.attempts.Conclude(problems...)
		return
	default:
		o.attempts.Await(o.inspection())
		return
	}

	if o.attempts.ContainerFinished() {
		return
	}
	o.Status.Engine, o.Ledger.Addresses, o.Ledger.APIClient = report.Engine, report.Addresses, o.Ledger.APIClient || report.APIClient
	if o.Status.ViaInterim() && o.AgainstInterim() != "" {
		o.Status.Sequential, o.Ledger.Sequence = true, o.checks.Sequence()
	} else if report.Addresses.Pinned && !o.Status.Sequential {
		o.Status.Sequential, o.Ledger.Sequence.Why = true, observed.SameAddress
	}
	if _, owner := preflight.Controller(o.Source.OwnerReferences); owner == preflight.KindJob && report.Engine.OnStockRuntime() && !o.Status.Sequential {
		o.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime,
			"A pod on the stock runtime is deleted before the commit, which its Job would count as a failure"))
		return
	}
	if o.Migration.StandsBy() && report.Engine.OnStockRuntime() {
		o.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonNeedsDroverRuntime, "A pod on the stock runtime cannot have a standby"))
		return
	}
	if o.attempts.StoppedBy(o.checks.NodeObjection()) {
		return
	}
	if o.Migration.Spec.DryRun {
		o.checks.Forecast()
	} else if o.Stores() {
		o.replaceInTurn(v1alpha1.PhasePreparing)
	} else {
		o.replaceInTurn(v1alpha1.PhaseScheduling)
	}
}

func (o opening) inspection() string {
	if o.Status.CurrentSource().Queued {
		return fmt.Sprintf("the agent on %s to inspect the pod, after those that are ahead of it", o.Status.SourceNode)
	}
	return fmt.Sprintf("the agent on %s to inspect the pod", o.Status.SourceNode)
}
