package plan

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// agentStartup is how long a node that has just joined is given to prove itself.
const agentStartup = 2 * time.Minute

// parking brings the replacement of a live move to where the agents take over.
type parking struct {
	*move
	attempts attempts
	placer   placer
	turn     turn
}

func (p parking) scheduling() {
	if p.attempts.sourceStopped() || p.attempts.sourceRestarted() || p.attempts.containerFinished() || p.attempts.agentGaveUp() || !p.placer.stands() {
		return
	}
	needs, problem := p.needs()
	if p.attempts.stoppedBy(problem) {
		return
	}
	node := p.Replacement.Spec.NodeName
	if node == "" {
		p.awaitLiveNode(p.Cluster.Census(needs))
		return
	}

	problem = p.Cluster.Compatible(node, needs)
	switch {
	case p.placer.misplaced():
	case problem == nil && p.cramped(node):
		p.ledger.Cramped = true
		p.attempts.giveUp(nil)
	case problem == nil:
		p.action = WithholdLabels
	case problem.Reason != v1alpha1.ReasonNodeNotCapable || p.Migration.Spec.TargetNode != "" ||
		p.late() || p.Now.Sub(p.boundAt()) >= agentStartup:
		p.attempts.giveUp(problem)
	default:
		p.attempts.await(fmt.Sprintf("the agent on the new node %s to pass its self-test", node))
	}
}

func (p parking) begin() {
	p.status.TargetNode = p.Replacement.Spec.NodeName
	p.enter(v1alpha1.PhaseParking)
	p.sayf("Waiting for %s.", p.parked())
}

func (p parking) awaitLiveNode(census preflight.Census) {
	if p.Migration.Spec.TargetNode == "" && !p.cancelled() {
		if p.late() && !p.maySuspend() && p.attempts.stoppedBy(census.Shortage()) {
			return
		}
		// A pod's affinity cannot change, so a node that has become fit takes a new replacement.
		if !p.late() && unschedulable(p.Replacement) != nil &&
			slices.ContainsFunc(census.Fit, func(node string) bool {
				return replacement.Avoids(p.Replacement, node) && p.Placement.Barred[node] == nil
			}) {
			p.attempts.giveUp(nil)
			return
		}
	}
	p.placer.awaitNode()
}

// boundAt returns when the replacement was given its node.
func (p parking) boundAt() time.Time {
	if scheduled := v1alpha1.PodCondition(p.Replacement, corev1.PodScheduled); scheduled != nil {
		return scheduled.LastTransitionTime.Time
	}
	return p.ledger.Since.Time
}

func (p parking) await() {
	if p.attempts.sourceStopped() || p.attempts.sourceRestarted() || p.attempts.containerFinished() || !p.placer.stands() || p.attempts.agentGaveUp() {
		return
	}
	if p.attempts.cancelledOrLate(p.parked()+holdup(p.Replacement)) || p.attempts.targetLeaves() || p.turn.awaitsSpace() {
		return
	}
	if p.status.CurrentTarget().State != v1alpha1.TargetParked || p.addressUnseen() {
		p.sayf("Waiting for %s.", p.parked())
		return
	}
	if p.turn.awaited() {
		return
	}
	// The old pod may be gone by the time that another replacement is needed.
	if (p.status.Sequential || p.status.Engine.OnStockRuntime()) && p.ledger.Sequence.Template == "" {
		p.placer.recordTemplate()
		return
	}
	if p.noteSource(); !p.Migration.StandsBy() {
		p.beginCopy()
		return
	}
	p.enter(v1alpha1.PhaseStandby)
	p.status.Deadline = nil
	p.sayf("Filling the standby %s on %s.", p.status.TargetPod, p.status.TargetNode)
}

func (p parking) beginCopy() {
	if p.status.ViaInterim() && !p.attempts.placeReserved() {
		return
	}
	p.status.TargetIPs = podIPs(p.Replacement)
	p.ledger.ParkedRestarts = replacement.Restarts(p.Replacement)
	p.enter(v1alpha1.PhaseCopying)
	if p.status.Engine.OnStockRuntime() && !p.status.Sequential {
		// Its agent deletes the old pod, at a moment of its own choice.
		p.reserveOwner(p.status.Deadline.Add(patience))
	}
	p.sayf("Waiting for %s.", p.copied())
}

// copying watches the agents move the pod.
type copying struct {
	*move
	finishing  finishing
	heldCopy   heldCopy
	sequential sequential
	attempts   attempts
	placer     placer
	standby    standby
}

func (c copying) watch() {
	if c.resumed() {
		c.finishing.begin()
		return
	} else if c.standby.rescues() {
		return
	}
	c.noteSource()
	c.heldCopy.judge()
	source := c.status.CurrentSource()
	// A pod on the stock runtime is deleted on its way to the commit, and a stored pod needs its node no more.
	mayBeGone := c.status.Engine.OnStockRuntime() && !c.status.Sequential ||
		source.State == v1alpha1.SourceStored && c.sourceGone() && !c.deletedByOwner()
	if c.sequential.takeSalvage() || !mayBeGone && c.attempts.sourceStopped() {
		return
	}
	switch {
	case !c.placer.stands() || c.attempts.agentGaveUp():
	case source.State == v1alpha1.SourceCommitted:
		c.unanswered()
	case source.State == v1alpha1.SourceStored && c.status.Sequential:
		c.sequential.takeCheckpoint()
	case c.copyHeld():
		if !c.attempts.cancelledOrLate(c.copied()) {
			c.heldCopy.say()
		}
	case c.attempts.targetLeaves():
	default:
		c.attempts.await(c.copied())
	}
}

// unanswered waits for the target, or for the source to ask it to abort.
func (c copying) unanswered() {
	if c.ledger.Step != v1alpha1.StepUnanswered {
		c.step(v1alpha1.StepUnanswered)
	}
	switch {
	case c.attempts.cancelledOrLate("the agent on " + c.status.TargetNode + " to answer"):
	case c.status.CurrentSource().Withdrawn():
		c.attempts.giveUp(&c.status.CurrentSource().Problems[0])
	default:
		c.heldCopy.sayTargetSilent()
	}
}

// heldCopy speaks for a source that is silent. A target keeps a whole copy through every deadline,
// because such a source may be dead. One that lives says so: it commits or gives up.
type heldCopy struct{ *move }

// judge sets status.heldCopy, once, for an attempt that is copying or was undone from that.
func (h heldCopy) judge() {
	if h.status.HeldCopy != "" || h.status.Sequential {
		return
	}
	source := h.status.CurrentSource()
	committed := h.sourceCommitted()
	switch {
	case h.copyUnwanted():
		h.status.HeldCopy = v1alpha1.HeldCopyDiscard
	case !h.copyHeld() || source.State == v1alpha1.SourceUndone || h.status.TargetOutOfService:
	case h.sourceGone() && (committed || len(replacement.SharedMounts(h.Replacement)) == 0):
		h.status.HeldCopy = v1alpha1.HeldCopyResume
	case h.sourceGone():
		// Cut off, the node may have thawed the pod. The copy would then write to files that are newer than itself.
		h.status.HeldCopy = v1alpha1.HeldCopyDiscard
	// A source that lived would have withdrawn by now. Only its deletion fences a pod on the stock runtime.
	case committed && h.waited(patience) && (!h.status.Engine.OnStockRuntime() || deleted(h.Source)):
		h.status.HeldCopy = v1alpha1.HeldCopyResume
	}
}

func (h heldCopy) say() {
	source, target := h.status.SourceNode, h.status.TargetNode
	if h.status.HeldCopy != "" {
		h.sayf("The agent on %s is silent. Waiting for the one on %s to act on status.heldCopy: %s.", source, target, h.status.HeldCopy)
		return
	}
	h.sayf("The agent on %s is silent, and node %s keeps a whole copy of the pod frozen. Delete this PodMigration to give that up, or start the agent. %s",
		source, target, ifOffForGood(source))
}

func (h heldCopy) sayTargetSilent() {
	target := h.status.TargetNode
	h.sayf("The pod was committed to node %s, whose agent has not said whether it resumed, so the old pod stays frozen on %s. "+
		"Start drover-agent there, or, if the node is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute",
		target, h.status.SourceNode, target, corev1.TaintNodeOutOfService)
}

func (h heldCopy) copyUnwanted() bool {
	cancelled := h.cancelled()
	if h.deletedForCommit() {
		// A commit that is under way is not worth a restore.
		return h.replacementProblem() != nil || cancelled && h.copyHeld()
	}
	return h.replacementProblem() != nil || cancelled || h.deletedByOwner()
}

func (h heldCopy) noteDeletion() {
	if h.Source != nil && h.status.Engine.OnStockRuntime() {
		h.ledger.DeletedByOther = h.Source.DeletionTimestamp != nil && !v1alpha1.DeletedForCommit(h.Source)
	}
}
