package plan

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replica"
)

// A target keeps a whole copy through every deadline, because a source that is silent may be
// dead. One that lives says so: it commits or gives up. Otherwise the controller speaks for it.

// judgeHeldCopy sets status.heldCopy, once, for an attempt that is copying or was undone from that.
func (d *decider) judgeHeldCopy() {
	if d.status.HeldCopy != "" || d.status.Sequential {
		return
	}
	source := d.status.CurrentSource()
	committed := d.sourceCommitted()
	switch {
	case d.copyUnwanted():
		d.status.HeldCopy = v1alpha1.HeldCopyDiscard
	case !d.copyHeld() || source.State == v1alpha1.SourceUndone || d.status.TargetOutOfService:
	case d.sourceGone() && (committed || len(replica.SharedMounts(d.Replacement)) == 0):
		d.status.HeldCopy = v1alpha1.HeldCopyResume
	case d.sourceGone():
		// Cut off, the node may have thawed the pod. The copy would then write to files that are newer than itself.
		d.status.HeldCopy = v1alpha1.HeldCopyDiscard
	// A source that lived would have withdrawn by now. Only its deletion fences a pod on the stock runtime.
	case committed && d.waited(patience) && (d.status.Engine != v1alpha1.EngineKubelet || deleted(d.Source)):
		d.status.HeldCopy = v1alpha1.HeldCopyResume
	}
}

// sourceCommitted reports whether the source is known to have recorded "go", and so never to have thawed.
func (d *decider) sourceCommitted() bool {
	source := d.status.CurrentSource()
	return source.State == v1alpha1.SourceCommitted && !source.Withdrawn() || source.State == v1alpha1.SourceMoved
}

func (d *decider) copyHeld() bool { return d.status.CurrentTarget().State == v1alpha1.TargetHeld }

// sourceGone does not believe a taint on a node that still reports.
func (d *decider) sourceGone() bool {
	return d.Cluster.OutOfService(d.status.SourceNode) && !d.Cluster.Ready(d.status.SourceNode)
}

func (d *decider) copyUnwanted() bool {
	cancelled := d.Migration.DeletionTimestamp != nil
	if d.deletedForCommit() {
		// A commit that is under way is not worth a restore.
		return d.replacementProblem() != nil || cancelled && d.copyHeld()
	}
	return d.replacementProblem() != nil || cancelled || d.deletedByOwner()
}

// deletedByOwner leaves out a pod that was evicted, or removed with its node.
func (d *decider) deletedByOwner() bool {
	if d.Source == nil {
		return !d.Cluster.OutOfService(d.status.SourceNode)
	}
	return d.Source.DeletionTimestamp != nil && !v1alpha1.PodHas(d.Source, corev1.DisruptionTarget)
}

// deletedForCommit reports whether the source's agent has deleted the old pod, or may have while nobody looked.
func (d *decider) deletedForCommit() bool {
	if d.status.Engine != v1alpha1.EngineKubelet || d.status.Sequential {
		return false
	}
	return deleted(d.Source) && !d.ledger.DeletedByOther
}

func (d *decider) noteDeletion() {
	if d.Source != nil && d.status.Engine == v1alpha1.EngineKubelet {
		d.ledger.DeletedByOther = d.Source.DeletionTimestamp != nil && !v1alpha1.DeletedForCommit(d.Source)
	}
}

func (d *decider) sayCopyHeld() {
	source, target := d.status.SourceNode, d.status.TargetNode
	if d.status.HeldCopy != "" {
		d.sayf("The agent on %s is silent. Waiting for the one on %s to act on status.heldCopy: %s.", source, target, d.status.HeldCopy)
		return
	}
	d.sayf("The agent on %s is silent, and node %s keeps a whole copy of the pod frozen. Delete this PodMigration to give that up, or start the agent. %s",
		source, target, ifOffForGood(source))
}

// rescueNote says what a resume without the source's word may have cost.
func (d *decider) rescueNote() string {
	if d.status.HeldCopy != v1alpha1.HeldCopyResume || d.sourceCommitted() {
		return ""
	}
	return " Node " + d.status.SourceNode + " was lost before the commit, so the pod resumed as it was frozen. If it ran on there after that, it knows nothing of it."
}

// takeSalvage reports whether the source has stored a pod that it had deleted for a commit
// which then failed. The move goes on as a sequential one that only the source can restore.
func (d *decider) takeSalvage() bool {
	report := d.status.CurrentSource()
	if report.State != v1alpha1.SourceStored || !d.deletedForCommit() {
		return false
	}
	d.status.Sequential, d.status.Reason, d.ledger.Sequence.Why = true, "", "its commit failed after the old pod's deletion"
	d.status.Checkpoint = &v1alpha1.StoredCheckpoint{Attempt: d.status.Attempt, Node: d.status.SourceNode}
	d.reservePlace()
	causes := slices.Concat(sourceProblems(report), d.agentProblems())
	if d.ledger.Cause != nil {
		causes = append(causes, *d.ledger.Cause)
	}
	d.nextTry(mostTelling(causes))
	return true
}
