package plan

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// placer has the replacement made, and waits for the scheduler to place it.
type placer struct {
	*move
	attempts attempts
	checks   checks
}

// stands reports whether the replacement exists and can still take
// over. Otherwise it has it created, or gives up.
func (p placer) stands() bool {
	if p.status.TargetPodUID == "" {
		if p.Replacement == nil {
			if !p.attempts.cancelledOrLate("the API server to create the replacement") {
				p.build(CreateReplacement)
			}
			return false
		}
		p.status.TargetPodUID = p.Replacement.UID
	}
	return !p.attempts.stoppedBy(p.replacementProblem())
}

// build has the attempt's replacement proposed or created. That of a
// sequential move is a placeholder.
func (p placer) build(action Action) {
	avoid := slices.Collect(maps.Keys(p.Placement.Barred))
	var pod *corev1.Pod
	if p.live() {
		needs, problem := p.needs()
		if p.attempts.stoppedBy(problem) {
			return
		}
		pod = replacement.Live(p.Migration, p.Source, needs.Origin, append(avoid, p.Cluster.Census(needs).Unfit...))
	} else {
		if p.ledger.Order == "" {
			p.ledger.Order = p.checks.handoffOrder()
		}
		pod = replacement.Handoff(p.Migration, p.Source, p.ledger.Order, avoid...)
	}
	if p.status.Sequential {
		replacement.MakePlaceholder(pod, p.Placement.Crowded != "")
		if _, owner := preflight.Controller(p.Source.OwnerReferences); preflight.Unknown(owner) {
			replacement.Anonymize(pod, p.Source)
		} else if p.Migration.Renames() {
			replacement.Weightless(pod)
		}
	} else if p.status.ViaInterim() {
		replacement.MakeInterim(pod, p.Source.Name)
	}
	if p.Migration.StandsBy() {
		p.ledger.Standby.Copied = replacement.Sum(p.Source)
	}
	p.action, p.pod = action, pod
}

// awaitNode waits for the scheduler. Only with no target named is a full cluster worth waiting out.
func (p placer) awaitNode() {
	refusal := unschedulable(p.Replacement)
	p.ledger.Unplaced = refusal != nil
	switch target := p.Migration.Spec.TargetNode; {
	case refusal == nil || p.cancelled():
		p.attempts.await("the scheduler to place the replacement " + p.status.TargetPod)
	case target != "":
		p.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "The scheduler cannot place the replacement on %s: %s", target, refusal.Message))
	case p.mustSuspend():
		p.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node takes the replacement, and time is short: %s", refusal.Message))
	case p.late():
		p.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonTargetFull, "No node took the replacement in %s: %s", p.allowance(), refusal.Message))
	default:
		p.sayf("Waiting for a node with room for the replacement %s: %s", p.status.TargetPod, refusal.Message)
	}
}

// misplaced gives up, and returns true, if the replacement was bound against its affinity.
func (p placer) misplaced() bool {
	node, target := p.Replacement.Spec.NodeName, p.Migration.Spec.TargetNode
	switch barred := p.Placement.Barred[node]; {
	case node == p.status.SourceNode && !p.Migration.Renames() || target != "" && node != target:
		p.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "The replacement %s was bound to %s, against its node affinity", p.status.TargetPod, node))
	case barred != nil:
		// It came to be barred after the replacement was made. The next one avoids it.
		p.attempts.giveUp(v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "%s", barred.Message))
	default:
		return false
	}
	return true
}

func (p placer) recordTemplate() {
	var origin *replacement.Origin
	if p.live() {
		needs, problem := p.needs()
		if p.attempts.stoppedBy(problem) {
			return
		}
		origin = &needs.Origin
	}
	p.action, p.pod = RecordTemplate, replacement.Template(p.Migration, p.Source, origin, p.ledger.Sequence.KeepName)
}
