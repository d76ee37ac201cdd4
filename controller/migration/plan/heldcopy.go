package plan

import (
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

// heldCopy speaks for a source that is silent. A target keeps a whole copy through every deadline,
// because such a source may be dead. One that lives says so: it commits or gives up.
type heldCopy struct{ *steps.Move }

// judge sets status.heldCopy, once, for an attempt that is copying or was undone from that.
func (h heldCopy) judge() {
	if h.Status.HeldCopy != "" || h.Status.Sequential {
		return
	}
	source := h.Status.CurrentSource()
	committed := h.SourceCommitted()
	switch {
	case h.copyUnwanted():
		h.Status.HeldCopy = v1alpha1.HeldCopyDiscard
	case !h.CopyHeld() || source.State == v1alpha1.SourceUndone || h.Status.TargetOutOfService:
	case h.SourceGone() && (committed || len(replacement.SharedMounts(h.Replacement)) == 0):
		h.Status.HeldCopy = v1alpha1.HeldCopyResume
	case h.SourceGone():
		// Cut off, the node may have thawed the pod. The copy would then write to files that are newer than itself.
		h.Status.HeldCopy = v1alpha1.HeldCopyDiscard
	// A source that lived would have withdrawn by now. Only its deletion fences a pod on the stock runtime.
	case committed && h.Waited(steps.Patience) && (!h.Status.Engine.OnStockRuntime() || observed.Deleted(h.Source)):
		h.Status.HeldCopy = v1alpha1.HeldCopyResume
	}
}

func (h heldCopy) say() {
	source, target := h.Status.SourceNode, h.Status.TargetNode
	if h.Status.HeldCopy != "" {
		h.Sayf("The agent on %s is silent. Waiting for the one on %s to act on status.heldCopy: %s.", source, target, h.Status.HeldCopy)
		return
	}
	h.Sayf("The agent on %s is silent, and node %s keeps a whole copy of the pod frozen. Delete this PodMigration to give that up, or start the agent. %s",
		source, target, ifOffForGood(source))
}

func (h heldCopy) sayTargetSilent() {
	target := h.Status.TargetNode
	h.Sayf("The pod was committed to node %s, whose agent has not said whether it resumed, so the old pod stays frozen on %s. "+
		"Start drover-agent there, or, if the node is off for good, run: kubectl taint node %s %s=nodeshutdown:NoExecute",
		target, h.Status.SourceNode, target, corev1.TaintNodeOutOfService)
}

func (h heldCopy) copyUnwanted() bool {
	cancelled := h.Cancelled()
	if h.DeletedForCommit() {
		// A commit that is under way is not worth a restore.
		return h.ReplacementProblem() != nil || cancelled && h.CopyHeld()
	}
	return h.ReplacementProblem() != nil || cancelled || h.DeletedByOwner()
}

func (h heldCopy) noteDeletion() {
	if h.Source != nil && h.Status.Engine.OnStockRuntime() {
		h.Ledger.DeletedByOther = h.Source.DeletionTimestamp != nil && !v1alpha1.DeletedForCommit(h.Source)
	}
}
