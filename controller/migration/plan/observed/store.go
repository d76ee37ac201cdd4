package observed

import (
	"time"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// schedulerPatience is how long a pod that is short of time waits for a node all the same.
	schedulerPatience = 2 * time.Second
	// suspensionLead is how long before its time is up a pod without a node is suspended, besides what its size takes.
	suspensionLead = 90 * time.Second
)

// Stores reports whether the attempt takes the pod to the store.
func (f *Facts) Stores() bool { return f.Ledger.Storing.Mode != "" && f.Status.Checkpoint == nil }

// MaySuspend reports whether the store can take a pod that no node does.
func (f *Facts) MaySuspend() bool {
	m := f.Migration
	return m.Spec.Store == v1alpha1.StoreSuspendIfNoRoom && f.HasStore && f.Live() && f.Ledger.Storing.Mode == "" &&
		!m.Spec.DryRun && !f.Cancelled() && !f.overdue()
}

// HasStoreToFallBackOn is like MaySuspend, but also true of a dry run, which foresees what an eviction would do.
func (f *Facts) HasStoreToFallBackOn() bool {
	return f.MaySuspend() || f.Migration.Spec.DryRun && f.HasStore && f.Live() && !f.Stores()
}

// PrefersStore reports whether a pod that finds only unfit nodes is suspended. A handoff would lose its state, unless it has a hook.
func (f *Facts) PrefersStore() bool { return f.MaySuspend() && f.Source != nil && !f.HasHook() }

// Unfitness returns why no node takes the pod live, if there are others and room is not what they lack.
func (f *Facts) Unfitness() *v1alpha1.Problem {
	if f.Source == nil {
		return nil
	}
	needs, problem := f.Needs()
	if shortage := f.Cluster.Census(needs).Shortage(); problem == nil && shortage != nil && shortage.Reason != v1alpha1.ReasonTargetFull {
		return shortage
	}
	return nil
}

// MustSuspend reports whether a longer wait for a node could leave too little time for that.
func (f *Facts) MustSuspend() bool {
	due, lead := f.Migration.Due(), suspensionLead+time.Duration(f.Status.CurrentSource().StagedBytes()/SlowestLoadRate)*time.Second
	return f.MaySuspend() && f.Waited(schedulerPatience) && !due.IsZero() && due.Sub(f.Now) < lead
}

// SlowestLoadRate is in bytes a second.
const SlowestLoadRate = 25 << 20
