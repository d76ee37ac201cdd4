package steps

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Placer has the replacement made, and waits for the scheduler to place it.
type Placer struct {
	*Move
	attempts Attempts
	checks   Checks
	quota    Quota
}

// Stands reports whether the replacement exists and can still take
// over. Otherwise it has it created, or gives up.
func (p Placer) Stands() bool {
	if p.Status.TargetPodUID == "" {
		if p.Replacement == nil {
			if p.quota.allowsTry() && !p.attempts.CancelledOrLate("the API server to create the replacement") {
				p.Build(action.CreateReplacement)
			}
			return false
		}
		p.Status.TargetPodUID = p.Replacement.UID
	}
	return !p.attempts.StoppedBy(p.ReplacementProblem())
}

// Build has the attempt's replacement proposed or created. That of a
// sequential move is a placeholder.
func (p Placer) Build(next action.Action) {
	avoid := slices.Collect(maps.Keys(p.Placement.Barred))
	var pod *corev1.Pod
	if p.Live() {
		needs, problem := p.Needs()
		if p.attempts.StoppedBy(problem) {
			return
		}
		pod = replacement.Live(p.Migration, p.Source, needs.Origin, append(avoid, p.Cluster.Census(needs).Unfit...))
	} else {
		if p.Ledger.Order == "" {
			p.Ledger.Order = p.checks.handoffOrder()
		}
		pod = replacement.Handoff(p.Migration, p.Source, p.Ledger.Order, avoid...)
	}
	if p.Status.Sequential {
		replacement.MakePlaceholder(pod, p.Placement.Crowded != "")
		if _, owner := preflight.Controller(p.Source.OwnerReferences); preflight.Unknown(owner) {
			replacement.Anonymize(pod, p.Source)
		} else if p.Migration.Renames() {
			replacement.Weightless(pod)
		}
	} else if p.Status.ViaInterim() {
		replacement.MakeInterim(pod, p.Source.Name)
	}
	replacement.KeepDeadline(pod, p.Source, p.Now)
	if p.Live() {
		p.Ledger.Standby.Copied = replacement.Sum(p.Source)
	}
	p.Action, p.Pod = next, pod
}

// AwaitNode waits for the scheduler. Only with no target named is a full cluster worth waiting out.
func (p Placer) AwaitNode() {
	refusal := observed.Unschedulable(p.Replacement)
	p.Ledger.Unplaced = refusal != nil
	switch target := p.Migration.Spec.TargetNode; {
	case refusal == nil || p.Cancelled():
		p.attempts.Await("the scheduler to place the replacement " + p.Status.TargetPod)
	case target != "":
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", target, refusal.Message))
	case p.MustSuspend():
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node takes the replacement, and time is short: %s", refusal.Message))
	case p.Late():
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node took the replacement in %s: %s", p.Allowance(), refusal.Message))
	default:
		p.sayWaiting(refusal.Message)
	}
}

// sayWaiting names what rules out every present node, whatever room it has, in place of the scheduler's refusal.
func (p Placer) sayWaiting(refusal string) {
	if p.MaySuspend() {
		if obstacle := cmp.Or(p.Placement.Hopeless, p.Unfitness()); obstacle != nil {
			p.Sayf("Waiting for a node that can take the replacement %s. %s.", p.Status.TargetPod, strings.TrimRight(obstacle.Message, ". "))
			return
		}
	}
	p.Sayf("Waiting for a node with room for the replacement %s: %s", p.Status.TargetPod, refusal)
}

// Misplaced gives up, and returns true, if the replacement was bound against its affinity.
func (p Placer) Misplaced() bool {
	node, target := p.Replacement.Spec.NodeName, p.Migration.Spec.TargetNode
	switch barred := p.Placement.Barred[node]; {
	case node == p.Status.SourceNode && !p.Migration.Renames() || target != "" && node != target:
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The replacement %s was bound to %s, against its node affinity", p.Status.TargetPod, node))
	case barred != nil && p.Placement.Hopeless != nil && p.MaySuspend():
		// A placeholder has no claims, so an autoscaler adds nodes anywhere. A suspended pod shows it what is needed.
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "%s", barred.Message))
	case barred != nil:
		// It came to be barred after the replacement was made. The next one avoids it.
		p.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", barred.Message))
	default:
		return false
	}
	return true
}

// RecordTemplate has the spec of a later replacement stored while the old pod exists.
func (p Placer) RecordTemplate() {
	var origin *replacement.Origin
	if p.Live() {
		needs, problem := p.Needs()
		if p.attempts.StoppedBy(problem) {
			return
		}
		origin = &needs.Origin
	}
	p.Action, p.Pod = action.RecordTemplate, replacement.Template(p.Migration, p.Source, origin, p.Ledger.Sequence.KeepName)
	replacement.Tolerate(p.Pod, p.Ledger.Standby.Tolerated)
	replacement.KeepDeadline(p.Pod, p.Source, p.Now)
}

// Outdated begins another attempt, and returns true, if the pod's spec has changed since the replacement was made, as
// in a resize. A sequential move and a standby have their own ways.
func (p Placer) Outdated() bool {
	copied := p.Ledger.Standby.Copied
	if copied == nil || p.Status.Sequential || p.Migration.Spec.Standby != "" || observed.Deleted(p.Source) || copied.Spec == replacement.Sum(p.Source).Spec {
		return false
	}
	p.attempts.GiveUp(nil)
	return true
}
