package steps

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// maxProblems bounds status.problems.
const maxProblems = 32

// Outcome ends the migration.
type Outcome struct{ *Move }

// Fail keeps why the move was not live after why it failed.
func (o Outcome) Fail(problems ...v1alpha1.Problem) {
	notLive := o.Status.Problems
	o.setProblems(slices.Concat(problems, notLive))
	o.Status.Message = problems[0].Explain()
	if len(notLive) > 0 {
		o.Status.Message += " A live move was ruled out by " + strings.TrimRight(notLive[0].Error(), ". \n") + "."
	}
	o.end(v1alpha1.PhaseFailed)
}

func (o Outcome) setProblems(problems []v1alpha1.Problem) {
	o.Status.Problems = problems[:min(len(problems), maxProblems)]
	o.Status.Reason = problems[0].Reason
}

// Succeed ends the migration well.
func (o Outcome) Succeed() {
	o.SaySuccess()
	o.end(v1alpha1.PhaseSucceeded)
}

// SaySuccess words the outcome so that it is as true of a dry run as of a real one.
func (o Outcome) SaySuccess() {
	switch o.Ledger.Order {
	case v1alpha1.OrderStartFirst:
		o.Sayf("The replacement starts afresh, and the old pod serves until it is ready.")
	case v1alpha1.OrderStopFirst:
		o.Sayf("The old pod stops, and then the replacement starts afresh.")
	case v1alpha1.OrderRecreate:
		o.Sayf("This is an ordered stop and start, as %s: the old pod stops, and then the replacement starts afresh.", o.Ledger.Sequence.Why)
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		o.Sayf("The replacement starts afresh, and the old pod hands its state over.")
	default:
		o.Sayf("The pod keeps its memory and files.")
		if o.Stores() {
			o.sayStored()
			return
		} else if o.Status.FromStore() {
			o.Sayf("The pod has resumed with the memory and files of PodSnapshot %s.", o.Status.Snapshot)
		} else if o.Status.Sequential {
			o.Status.Message += " As " + o.Ledger.Sequence.Why + ", its pause includes the old pod's end and the new one's set-up."
		} else if second := o.Ledger.Rename.FrozenMilliseconds; second > 0 {
			o.Status.Message += fmt.Sprintf(" It kept its name by way of an interim pod, and paused twice: for %d and %d ms.", o.FirstPause(), second)
		} else if o.Status.ViaInterim() {
			o.Status.Message += " It keeps its name by way of an interim pod, and so pauses twice."
		}
		// A resume without the source's word may have cost something.
		if failover := o.Status.Failover; failover != nil {
			o.Status.Message = fmt.Sprintf("Node %s was lost, so the pod went on from its standby's checkpoint of %s. It lost the %.1f s from then until the node fell silent.",
				o.Status.SourceNode, failover.CheckpointAt.UTC().Format(time.RFC3339), float64(failover.LostMilliseconds)/1000)
		} else if o.Status.HeldCopy == v1alpha1.HeldCopyResume && !o.SourceCommitted() {
			o.Status.Message += " Node " + o.Status.SourceNode + " was lost before the commit, so the pod resumed as it was frozen. If it ran on there after that, it knows nothing of it."
		}
		o.reportIdentity()
		o.reportConnections()
		if report := o.Status.Source; report != nil && report.EndedSessions > 0 {
			o.Status.Message += fmt.Sprintf(" Execs, attaches and ephemeral containers that were ended: %d.", report.EndedSessions)
		}
	}
	if o.Source != nil && o.Status.Retiring() {
		o.Status.Message += " The old pod " + o.Source.Name + " is still terminating on " + o.Status.SourceNode + "."
	}
}

func (o Outcome) sayStored() {
	if o.Migration.Spec.DryRun {
		o.Sayf("The pod's memory and files can be stored.")
	} else {
		o.Sayf("PodSnapshot %s has the pod's memory and files, and the pod runs on.", o.Status.Snapshot)
	}
}

func (o Outcome) end(phase v1alpha1.Phase) {
	o.Enter(phase)
	if o.Migration.Spec.DryRun {
		o.Status.OnEviction = o.foreseeEviction()
	}
	o.Status.Reservation = nil
	o.Status.CompletionTime = new(metav1.NewTime(o.Now))
}

func (o Outcome) reportIdentity() {
	if kept := o.Ledger.Addresses.Kept; len(kept) > 0 {
		o.Status.Message += " It is still reached at " + strings.Join(kept, " and ") + "."
	}
	if o.Ledger.APIClient && o.Ledger.Sequence.KeepName {
		o.Status.Message += " It calls the API server, and a token that it has cached ends with the old pod, whose name is needed: have its hook " +
			v1alpha1.AnnotationAfterMove + " read the token again."
	}
}

func (o Outcome) reportConnections() {
	o.Status.Connections = cmp.Or(o.Status.CurrentTarget().Connections, o.Status.CurrentSource().Connections).Then(o.Ledger.Rename.Connections)
	if summary := o.Status.Connections.Summary(); summary != "" {
		o.Status.Message += " " + summary
	}
}

// foreseeEviction returns what `kubectl drain` would do to the pod of a dry run that has ended.
// It is empty where that dry run asked for another move than an eviction would, and for a
// pod that is moving already, since an eviction would wait for that.
func (o Outcome) foreseeEviction() v1alpha1.Outcome {
	pod, spec := o.Source, &o.Migration.Spec
	if pod == nil || o.Stores() || spec.TargetNode != "" || o.Status.Reason == v1alpha1.ReasonAlreadyMigrating {
		return ""
	}
	policy := v1alpha1.EvictionPolicyOf(o.Governed())
	passed, unasked := o.Status.Phase == v1alpha1.PhaseSucceeded, o.Ledger.RestartWithheld
	budgetShut := preflight.Disruption(pod, o.Budgets) != nil
	interrupts := preflight.KeepsName(pod, nil) && o.AgainstInterim() != ""
	switch {
	case preflight.OfItsNode(pod):
		return v1alpha1.OutcomeSkipped
	case policy == "" || policy == v1alpha1.OnEvictionEvict:
	case policy != v1alpha1.OnEvictionHandoff && spec.Strategy == v1alpha1.StrategyHandoff:
		return ""
	case policy != v1alpha1.OnEvictionHandoff && passed && o.Live() && (!budgetShut || !interrupts):
		return v1alpha1.OutcomeMoved
	case budgetShut, policy == v1alpha1.OnEvictionBlock && (!o.HasHook() || !passed && !unasked):
		return v1alpha1.OutcomeBlocked
	case policy == v1alpha1.OnEvictionMigrate && o.HasStore && (o.Ledger.LacksOnlyNode || o.Live() && lacksRoom(o.Status.Reason)):
		return v1alpha1.OutcomeSuspended
	case passed || unasked:
		return v1alpha1.OutcomeHandedOff
	}
	if budgetShut {
		return v1alpha1.OutcomeBlocked
	}
	return preflight.EvictedOutcome(pod)
}
