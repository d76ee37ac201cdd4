package v1alpha1

import corev1 "k8s.io/api/core/v1"

// HeldCopyOrder is the controller's word on a whole copy that the target holds.
type HeldCopyOrder string

const (
	// HeldCopyResume means that the old pod will never run again: its node is gone, or has committed.
	HeldCopyResume HeldCopyOrder = "Resume"
	// HeldCopyDiscard means that the copy is not wanted, or may be older than the pod's volumes.
	HeldCopyDiscard HeldCopyOrder = "Discard"
)

// CommitGraceSeconds is the grace period with which an agent deletes an old pod on the stock runtime
// for its commit. It keeps that pod forwarding until its replacement is ready, and it tells
// this deletion from most others.
const CommitGraceSeconds = 127

// DeletedForCommit reports whether a pod is terminating with that grace period.
func DeletedForCommit(pod *corev1.Pod) bool {
	return pod != nil && pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == CommitGraceSeconds
}

// Withdrawn reports whether a source that has committed asks its target to abort after all.
func (r SourceReport) Withdrawn() bool { return r.State == SourceCommitted && len(r.Problems) > 0 }
