package plan

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// agentStartup is how long a node that has just joined is given to prove itself.
const agentStartup = 2 * time.Minute

// parking brings the replacement of a live move to where the agents take over.
type parking struct {
	*steps.Move
	attempts steps.Attempts
	placer   steps.Placer
	turn     steps.Turn
}

func (p parking) scheduling() {
	if p.attempts.SourceStopped() || p.attempts.SourceRestarted() || p.attempts.ContainerFinished() || p.attempts.AgentGaveUp() || !p.placer.Stands() {
		return
	}
	needs, problem := p.Needs()
	if p.attempts.StoppedBy(problem) {
		return
	}
	node := p.Replacement.Spec.NodeName
	if node == "" {
		p.awaitLiveNode(p.Cluster.Census(needs))
		return
	}

	problem = p.Cluster.Compatible(node, needs)
	switch {
	case p.placer.Misplaced():
	case problem == nil && p.Cramped(node):
		p.Ledger.Cramped = true
		p.attempts.GiveUp(nil)
	case problem == nil:
		p.Action = action.WithholdLabels
	case problem.Reason != v1alpha1.ReasonNodeNotCapable || p.Migration.Spec.TargetNode != "" ||
		p.Late() || p.Now.Sub(p.boundAt()) >= agentStartup:
		p.attempts.GiveUp(problem)
	default:
		p.attempts.Await(fmt.Sprintf("the agent on the new node %s to pass its self-test", node))
	}
}

func (p parking) begin() {
	p.Status.TargetNode = p.Replacement.Spec.NodeName
	p.Enter(v1alpha1.PhaseParking)
	p.Sayf("Waiting for %s.", p.Parked())
}

func (p parking) awaitLiveNode(census preflight.Census) {
	if p.Migration.Spec.TargetNode == "" && !p.Cancelled() {
		if p.Late() && !p.MaySuspend() && p.attempts.StoppedBy(census.Shortage()) {
			return
		}
		// A pod's affinity cannot change, so a node that has become fit takes a new replacement.
		if !p.Late() && observed.Unschedulable(p.Replacement) != nil &&
			slices.ContainsFunc(census.Fit, func(node string) bool {
				return replacement.Avoids(p.Replacement, node) && p.Placement.Barred[node] == nil
			}) {
			p.attempts.GiveUp(nil)
			return
		}
	}
	p.placer.AwaitNode()
}

// boundAt returns when the replacement was given its node.
func (p parking) boundAt() time.Time {
	if scheduled := v1alpha1.PodCondition(p.Replacement, corev1.PodScheduled); scheduled != nil {
		return scheduled.LastTransitionTime.Time
	}
	return p.Ledger.Since.Time
}

func (p parking) await() {
	if p.attempts.SourceStopped() || p.attempts.SourceRestarted() || p.attempts.ContainerFinished() || !p.placer.Stands() || p.attempts.AgentGaveUp() {
		return
	}
	if p.attempts.CancelledOrLate(p.Parked()+observed.Holdup(p.Replacement)) || p.attempts.TargetLeaves() || p.placer.Outdated() || p.turn.AwaitsSpace() {
		return
	}
	if p.Status.CurrentTarget().State != v1alpha1.TargetParked || p.AddressUnseen() {
		p.Sayf("Waiting for %s.", p.Parked())
		return
	}
	if p.turn.Awaited() {
		return
	}
	// The old pod may be gone by the time that another replacement is needed.
	if (p.Status.Sequential || p.Status.Engine.OnStockRuntime()) && p.Ledger.Sequence.Template == "" {
		p.placer.RecordTemplate()
		return
	}
	// Its agent deletes such a pod without waiting for this controller.
	if p.Status.Engine.OnStockRuntime() && !p.Status.Sequential && p.Ledger.Shelter != v1alpha1.ShelterDone {
		p.Ledger.Shelter, p.Action = v1alpha1.ShelterBegun, action.Shelter
		return
	}
	if p.NoteSource(); !p.Migration.StandsBy() {
		p.beginCopy()
		return
	}
	p.Enter(v1alpha1.PhaseStandby)
	p.Status.Deadline = nil
	p.Sayf("Filling the standby %s on %s.", p.Status.TargetPod, p.Status.TargetNode)
}

func (p parking) beginCopy() {
	if p.Status.ViaInterim() && !p.attempts.PlaceReserved() {
		return
	}
	p.Status.TargetIPs = observed.PodIPs(p.Replacement)
	p.Ledger.ParkedRestarts = replacement.Restarts(p.Replacement)
	p.Enter(v1alpha1.PhaseCopying)
	if p.Status.Engine.OnStockRuntime() && !p.Status.Sequential {
		// Its agent deletes the old pod, at a moment of its own choice.
		p.ReserveOwner(p.Status.Deadline.Add(steps.Patience))
	}
	p.Sayf("Waiting for %s.", p.Copied())
}
