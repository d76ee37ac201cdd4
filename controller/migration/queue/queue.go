// Package queue decides whose turn it is among migrations. It keeps nothing:
// who holds a place and who waits for one follows from their statuses.
//
// A live move needs a place in the cluster, on its source and on its target, and holds them only while
// it can copy. So it passes two gates: one before its replacement is created, and one before it copies.
package queue

import (
	"cmp"
	"slices"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

const (
	// approachTime is how long a place is kept for a replacement to be scheduled, and again to be parked.
	approachTime = 15 * time.Second
	// idleTime is how long a copy keeps its place without progress.
	idleTime = time.Minute
	// measuringTime is how long a pod under a deadline waits for the sizes of the others.
	measuringTime = 5 * time.Second
	// gatheringTime is how long one that does not fit waits for others, whose migrations a drain is still creating.
	gatheringTime = 3 * time.Second
)

type migration = v1alpha1.PodMigration

// Queue is the migrations of a cluster at one time.
type Queue struct {
	Now     time.Time
	Cluster preflight.Cluster
	// ClusterLimit is 0 for none.
	ClusterLimit int32
	// All may hold an older version of the migration that is asked about.
	All []migration
}

func (q Queue) limits(node string) v1alpha1.MigrationLimits {
	if published := q.Cluster.Agents[node]; published != nil {
		return published.Status.Limits
	}
	return v1alpha1.MigrationLimits{}
}

// others returns those but m that match. A standby takes no place: the move that it carries out does.
func (q Queue) others(m *migration, match func(*migration) bool) (found []*migration) {
	for i := range q.All {
		if other := &q.All[i]; other.UID != m.UID && other.Spec.Standby == "" && match(other) {
			found = append(found, other)
		}
	}
	return found
}

// AtGate reports whether the migration's next step needs its turn.
func AtGate(m *migration) bool { return Beginning(m) || readyToCopy(m) }

// Beginning reports whether the migration is at the first gate.
func Beginning(m *migration) bool {
	return !m.Spec.DryRun && !m.Renames() && m.Spec.Standby == "" && (m.Status.Phase == v1alpha1.PhaseQueued ||
		m.Status.Phase == v1alpha1.PhasePreflight && m.Status.CurrentSource().State == v1alpha1.SourceChecked)
}

// readyToSchedule leaves out handoffs, which copy nothing.
func readyToSchedule(m *migration) bool {
	return Beginning(m) && m.Status.Strategy != v1alpha1.StrategyHandoff
}

func readyToCopy(m *migration) bool {
	return m.Status.Phase == v1alpha1.PhaseParking && m.Status.CurrentTarget().State == v1alpha1.TargetParked && !m.Renames() && m.Spec.Standby == ""
}

// heldBack reports whether the migration waits for something other than a place, and so keeps none.
func heldBack(m *migration) bool {
	return m.Cancelled() || slices.Contains([]v1alpha1.Reason{
		v1alpha1.ReasonBudgetBusy, v1alpha1.ReasonDisruptionBudget, v1alpha1.ReasonCoolingDown, v1alpha1.ReasonFollowersFirst, v1alpha1.ReasonSteppingDown,
	}, m.Status.Reason)
}

// approaching reports whether the migration is between the gates, and likely to reach the second soon.
func (q Queue) approaching(m *migration) bool {
	status := &m.Status
	between := status.Phase == v1alpha1.PhaseScheduling && !status.Ledger.Unplaced || status.Phase == v1alpha1.PhaseParking && status.CurrentTarget().State == "" ||
		status.Phase == v1alpha1.PhasePreparing
	return between && q.Now.Sub(status.Ledger.Since.Time) < approachTime
}

func (q Queue) copying(m *migration) bool {
	return m.Status.Phase == v1alpha1.PhaseCopying && q.Now.Before(m.Status.StallsAt(idleTime))
}

func target(m *migration) string { return cmp.Or(m.Status.TargetNode, m.Spec.TargetNode) }

// Wait returns what m has to wait for, or nil. Nil holds only if All is current, and until another migration passes a gate.
func (q Queue) Wait(m *migration) *v1alpha1.Problem {
	first, urgency := readyToSchedule(m), q.class(m)
	if !first && !readyToCopy(m) {
		return nil
	}
	if first && urgency <= classOverflows && q.awaitsSizes(m) {
		return v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "Other pods of node %s are being measured, so that what fits in the deadline moves first", m.Status.SourceNode)
	}
	holding := q.others(m, func(other *migration) bool {
		return q.copying(other) || first && (q.approaching(other) || readyToCopy(other)) && q.class(other) <= urgency
	})
	waiting := append(q.others(m, func(other *migration) bool {
		return !heldBack(other) && (first && readyToSchedule(other) || !first && readyToCopy(other))
	}), m)
	q.inTurn(waiting, holding)

	taken := places{Queue: q, firstGate: first, taken: map[pool]int32{}, staged: map[string]int64{}}
	for _, other := range holding {
		taken.claim(other, true)
	}
	// One that waits keeps its turn on its nodes, so none starves. It keeps none
	// in the cluster while a node holds it up, so one drain does not stop all others.
	for _, other := range waiting[:slices.Index(waiting, m)] {
		if taken.overShare(other) == nil {
			taken.claim(other, taken.nodeBusy(other) == nil)
		}
	}
	return cmp.Or(taken.nodeBusy(m), taken.clusterBusy(), taken.overShare(m))
}

func (q Queue) awaitsSizes(m *migration) bool {
	return q.class(m) == classOverflows && q.Now.Sub(m.Status.StartTime.Time) < gatheringTime ||
		len(q.others(m, func(other *migration) bool { return q.beingMeasured(other, m.Status.SourceNode) })) > 0
}

func (q Queue) beingMeasured(m *migration, node string) bool {
	return m.Status.Phase == v1alpha1.PhasePreflight && !m.Spec.DryRun && m.Status.SourceNode == node && m.Status.CurrentSource().State == "" &&
		!m.Due().IsZero() && q.Now.Sub(m.Status.StartTime.Time) < measuringTime
}

// StallsAt is like the status's, but a migration that waits for others is as alive as the liveliest of them.
func (q Queue) StallsAt(m *migration, usual time.Duration) time.Time {
	latest := m.Status.StallsAt(usual)
	if m.Status.Ledger.QueuedSince == nil {
		return latest
	} else if m.Status.Reason == v1alpha1.ReasonCoolingDown {
		return latest.Add(time.Duration(m.Spec.CoolDownSeconds) * time.Second)
	}
	holdsUp := q.holdingUp(m)
	for _, other := range q.others(m, func(other *migration) bool { return other.Status.TargetPod != "" && holdsUp(other) }) {
		if at := other.Status.StallsAt(usual); at.After(latest) {
			latest = at
		}
	}
	return latest
}

// holdingUp returns a test of whether another migration has, or has had, a part in what m waits for.
func (q Queue) holdingUp(m *migration) func(*migration) bool {
	switch m.Status.Reason {
	case v1alpha1.ReasonSourceBusy, v1alpha1.ReasonFollowersFirst, v1alpha1.ReasonTargetBusy:
		awaited := q.awaitedPools(m)
		return func(other *migration) bool {
			return awaited[sourcePool(other)] || awaited[targetPool(other)] || awaited[clusterPool]
		}
	case v1alpha1.ReasonBudgetBusy:
		return func(other *migration) bool {
			return other.Namespace == m.Namespace && len(other.Status.Ledger.Budgets) > 0
		}
	}
	return func(*migration) bool { return true }
}

// awaitedPools returns those of m's nodes, and those that others wait for while they keep their turn in one of these.
func (q Queue) awaitedPools(m *migration) map[pool]bool {
	leadsTo := map[pool][]pool{}
	for _, other := range q.others(m, func(other *migration) bool { return other.Status.Ledger.QueuedSince != nil && !heldBack(other) }) {
		next := clusterPool
		switch other.Status.Reason {
		case v1alpha1.ReasonSourceBusy:
			next = sourcePool(other)
		case v1alpha1.ReasonTargetBusy:
			next = targetPool(other)
		}
		for _, kept := range nodePools(other) {
			leadsTo[kept] = append(leadsTo[kept], next)
		}
	}
	awaited := map[pool]bool{}
	for open := nodePools(m); len(open) > 0; open = open[1:] {
		if !awaited[open[0]] {
			awaited[open[0]] = true
			open = append(open, leadsTo[open[0]]...)
		}
	}
	return awaited
}
