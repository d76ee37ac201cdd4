package steps

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// quotaLag is how long a quota may go on counting a pod that has gone.
const quotaLag = 10 * time.Second

// Quota has the migrations of a namespace take turns at the room that its ResourceQuotas leave.
type Quota struct {
	*Move
	attempts Attempts
	deadline Deadline
}

// RefusalMayPass reports whether an attempt may begin although a quota has refused the proposed replacement: there will be no
// second pod beside this one, or another migration has the room for now.
func (q Quota) RefusalMayPass() bool {
	return q.Status.Phase == v1alpha1.PhasePending && (q.Stores() || slices.ContainsFunc(q.Neighbours, func(other v1alpha1.PodMigration) bool {
		creating := q.isRival(&other) && !other.Status.Phase.Final() && other.Status.TargetPod != ""
		return creating || q.hasRoom(other)
	}))
}

// Awaited reports whether the attempt waits after a quota's refusal.
func (q Quota) Awaited() bool {
	held := q.Ledger.QuotaHeldAt
	switch i := slices.IndexFunc(q.Neighbours, q.hasRoom); {
	case i >= 0:
		// Each write of the status brings another try at once.
		if held == nil || q.Now.Sub(held.Time) >= quotaLag {
			q.Ledger.QuotaHeldAt = new(metav1.NewMicroTime(q.Now))
		}
		if slices.ContainsFunc(q.Neighbours, func(other v1alpha1.PodMigration) bool {
			return q.hasRoom(other) && (other.Status.Ledger.QueuedSince != nil || q.Now.Before(other.Status.StallsAt(q.Timeout())))
		}) {
			q.Ledger.ProgressAt = q.Ledger.QuotaHeldAt
			q.deadline.FollowProgress()
		}
		q.Sayf("Waiting for PodMigration %s to give the quota's room back.", q.Neighbours[i].Name)
	case held != nil && q.Now.Sub(held.Time) < 2*quotaLag,
		(q.Status.Attempt > 1 || q.Status.Phase != v1alpha1.PhasePending) && !q.Migration.Spec.DryRun && !q.Waited(quotaLag):
		q.attempts.Await("the quota to let go of an earlier pod")
	default:
		return false
	}
	return true
}

// allowsTry reports whether an attempt that may have waited for the quota can create its replacement now. Otherwise it waits or gives up.
func (q Quota) allowsTry() bool {
	switch {
	case q.Ledger.QuotaHeldAt == nil || q.Cancelled():
	case q.Late() || q.MustSuspend():
		q.attempts.GiveUp(v1alpha1.Problemf(v1alpha1.ReasonQuotaExceeded, "Other migrations have held the room that the namespace's quota leaves"))
		return false
	case slices.ContainsFunc(q.Neighbours, func(other v1alpha1.PodMigration) bool { return q.isRival(&other) && q.isBetweenPods(&other.Status) }):
		q.Sayf("Waiting for a pod that is frozen to get the quota's room first.")
		return false
	}
	return true
}

func (q Quota) isRival(other *v1alpha1.PodMigration) bool {
	return other.UID != q.Migration.UID && !other.Spec.DryRun && !other.StandsBy() && !other.Status.InStore() && !other.Status.AwaitsName()
}

// hasRoom reports whether the quota counts a second pod of that migration, or may still.
func (q Quota) hasRoom(other v1alpha1.PodMigration) bool {
	status := &other.Status
	if finished := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionFinished); status.Over() && (finished == nil || q.Now.Sub(finished.LastTransitionTime.Time) >= quotaLag) {
		return false
	}
	return q.isRival(&other) && (status.TargetPodUID != "" || q.isBetweenPods(status))
}

// isBetweenPods reports whether a sequential move is deleting its pods, or about to create the next. One that is refused for long is not.
func (q Quota) isBetweenPods(status *v1alpha1.PodMigrationStatus) bool {
	return status.Phase == v1alpha1.PhaseReplacing && status.TargetPodUID == "" && q.Now.Sub(status.Ledger.Since.Time) < Patience
}
