package plan

import (
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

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
	cancelled := h.Migration.DeletionTimestamp != nil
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
