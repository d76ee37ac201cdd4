package plan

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

// outcome ends the migration.
type outcome struct{ *move }

// fail keeps why the move was not live after why it failed.
func (o outcome) fail(problems ...v1alpha1.Problem) {
	notLive := o.status.Problems
	o.setProblems(slices.Concat(problems, notLive))
	o.status.Message = problems[0].Explain()
	if len(notLive) > 0 {
		o.status.Message += " A live move was ruled out by " + strings.TrimRight(notLive[0].Error(), ". \n") + "."
	}
	o.end(v1alpha1.PhaseFailed)
}

func (o outcome) setProblems(problems []v1alpha1.Problem) {
	o.status.Problems = problems[:min(len(problems), maxProblems)]
	o.status.Reason = problems[0].Reason
}

func (o outcome) succeed() {
	o.saySuccess()
	o.end(v1alpha1.PhaseSucceeded)
}

// saySuccess words the outcome so that it is as true of a dry run as of a real one.
func (o outcome) saySuccess() {
	switch o.ledger.Order {
	case v1alpha1.OrderStartFirst:
		o.sayf("The replacement starts afresh, and the old pod serves until it is ready.")
	case v1alpha1.OrderStopFirst:
		o.sayf("The old pod stops, and then the replacement starts afresh.")
	case v1alpha1.OrderRecreate:
		o.sayf("This is an ordered stop and start, as %s: the old pod stops, and then the replacement starts afresh.", o.ledger.Sequence.Why)
	case v1alpha1.OrderHook, v1alpha1.OrderSuccessor:
		o.sayf("The replacement starts afresh, and the old pod hands its state over.")
	default:
		o.sayf("The pod keeps its memory and files.")
		if o.stores() {
			o.sayStored()
			return
		} else if o.status.FromStore() {
			o.sayf("The pod has resumed with the memory and files of PodSnapshot %s.", o.status.Snapshot)
		} else if o.status.Sequential {
			o.status.Message += " As " + o.ledger.Sequence.Why + ", its pause includes the old pod's end and the new one's set-up."
		} else if second := o.ledger.Rename.FrozenMilliseconds; second > 0 {
			o.status.Message += fmt.Sprintf(" It kept its name by way of an interim pod, and paused twice: for %d and %d ms.", o.firstPause(), second)
		} else if o.status.ViaInterim() {
			o.status.Message += " It keeps its name by way of an interim pod, and so pauses twice."
		}
		// A resume without the source's word may have cost something.
		if failover := o.status.Failover; failover != nil {
			o.status.Message = fmt.Sprintf("Node %s was lost, so the pod went on from its standby's checkpoint of %s. It lost the %.1f s from then until the node fell silent.",
				o.status.SourceNode, failover.CheckpointAt.UTC().Format(time.RFC3339), float64(failover.LostMilliseconds)/1000)
		} else if o.status.HeldCopy == v1alpha1.HeldCopyResume && !o.sourceCommitted() {
			o.status.Message += " Node " + o.status.SourceNode + " was lost before the commit, so the pod resumed as it was frozen. If it ran on there after that, it knows nothing of it."
		}
		o.reportIdentity()
		o.reportConnections()
		if report := o.status.Source; report != nil && report.EndedSessions > 0 {
			o.status.Message += fmt.Sprintf(" Execs, attaches and ephemeral containers that were ended: %d.", report.EndedSessions)
		}
	}
	if o.Source != nil && o.status.Retiring() {
		o.status.Message += " The old pod " + o.Source.Name + " is still terminating on " + o.status.SourceNode + "."
	}
}

func (o outcome) sayStored() {
	if o.Migration.Spec.DryRun {
		o.sayf("The pod's memory and files can be stored.")
	} else {
		o.sayf("PodSnapshot %s has the pod's memory and files, and the pod runs on.", o.status.Snapshot)
	}
}

func (o outcome) end(phase v1alpha1.Phase) {
	o.enter(phase)
	if o.Migration.Spec.DryRun {
		o.status.OnEviction = o.foreseeEviction()
	}
	o.status.Reservation = nil
	o.status.CompletionTime = new(metav1.NewTime(o.Now))
}

func (o outcome) reportIdentity() {
	if kept := o.ledger.Addresses.Kept; len(kept) > 0 {
		o.status.Message += " It is still reached at " + strings.Join(kept, " and ") + "."
	}
	if o.ledger.APIClient && o.ledger.Sequence.KeepName {
		o.status.Message += " It calls the API server, and a token that it has cached ends with the old pod, whose name is needed: have its hook " +
			v1alpha1.AnnotationAfterMove + " read the token again."
	}
}

func (o outcome) reportConnections() {
	o.status.Connections = cmp.Or(o.status.CurrentTarget().Connections, o.status.CurrentSource().Connections).Then(o.ledger.Rename.Connections)
	if summary := o.status.Connections.Summary(); summary != "" {
		o.status.Message += " " + summary
	}
}

// foreseeEviction returns what `kubectl drain` would do to the pod of a dry run that has ended.
// It is empty where that dry run asked for another move than an eviction would, and for a
// pod that is moving already, since an eviction would wait for that.
func (o outcome) foreseeEviction() v1alpha1.Outcome {
	pod, spec := o.Source, &o.Migration.Spec
	if pod == nil || o.stores() || spec.TargetNode != "" || o.status.Reason == v1alpha1.ReasonAlreadyMigrating {
		return ""
	}
	policy := v1alpha1.EvictionPolicyOf(o.governed())
	passed, unasked := o.status.Phase == v1alpha1.PhaseSucceeded, o.ledger.RestartWithheld
	budgetShut := preflight.Disruption(pod, o.Budgets) != nil
	interrupts := preflight.KeepsName(pod, nil) && o.againstInterim() != ""
	switch {
	case preflight.OfItsNode(pod):
		return v1alpha1.OutcomeSkipped
	case policy == "" || policy == v1alpha1.OnEvictionEvict:
	case policy != v1alpha1.OnEvictionHandoff && spec.Strategy == v1alpha1.StrategyHandoff:
		return ""
	case policy != v1alpha1.OnEvictionHandoff && passed && o.live() && (!budgetShut || !interrupts):
		return v1alpha1.OutcomeMoved
	case budgetShut, policy == v1alpha1.OnEvictionBlock && (!o.hasHook() || !passed && !unasked):
		return v1alpha1.OutcomeBlocked
	case policy == v1alpha1.OnEvictionMigrate && o.HasStore && o.live() && o.status.Reason == v1alpha1.ReasonTargetFull:
		return v1alpha1.OutcomeSuspended
	case passed || unasked:
		return v1alpha1.OutcomeHandedOff
	}
	if budgetShut {
		return v1alpha1.OutcomeBlocked
	}
	return preflight.EvictedOutcome(pod)
}
