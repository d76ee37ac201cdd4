// Package queue decides whose turn it is among live migrations. It keeps nothing:
// who holds a place and who waits for one follows from their statuses.
//
// A migration passes two gates. Before its replacement is created it needs a place
// in the cluster, on its source, and on its target if it names one. Before it
// copies it needs one on the target, which the scheduler may have chosen meanwhile.
package queue

import (
	"cmp"
	"math"
	"slices"

	"drover.dev/drover/api/v1alpha1"
)

// Limits are the cluster's, and by name those of its nodes. Zero means no limit.
type Limits struct {
	Cluster int32
	Nodes   map[string]*v1alpha1.MigrationNode
}

func (l Limits) of(node string) v1alpha1.MigrationLimits {
	if published := l.Nodes[node]; published != nil {
		return published.Status.Limits
	}
	return v1alpha1.MigrationLimits{}
}

type migration = v1alpha1.PodMigration

// AtGate reports whether the migration's next step needs its turn.
func AtGate(m *migration) bool { return Beginning(m) || readyToCopy(m) }

// readyToSchedule leaves out handoffs, which copy nothing.
func readyToSchedule(m *migration) bool {
	return Beginning(m) && m.Status.Strategy != v1alpha1.StrategyHandoff
}

// heldBack reports whether the migration waits for something other than a place, and so keeps none.
func heldBack(m *migration) bool {
	return slices.Contains([]v1alpha1.Reason{
		v1alpha1.ReasonBudgetBusy, v1alpha1.ReasonDisruptionBudget, v1alpha1.ReasonCoolingDown, v1alpha1.ReasonFollowersFirst, v1alpha1.ReasonSteppingDown,
	}, m.Status.Reason)
}

// Beginning reports whether the migration is at the first gate.
func Beginning(m *migration) bool {
	return !m.Spec.DryRun && (m.Status.Phase == v1alpha1.PhaseQueued ||
		m.Status.Phase == v1alpha1.PhasePreflight && m.Status.CurrentSource().State == v1alpha1.SourceChecked)
}

func readyToCopy(m *migration) bool {
	return m.Status.Phase == v1alpha1.PhaseParking && m.Status.CurrentTarget().State == v1alpha1.TargetParked
}

// underWay leaves out Undoing and Finishing, which copy nothing and can wait long for a lost node.
func underWay(m *migration) bool {
	return m.Status.Phase == v1alpha1.PhaseScheduling || m.Status.Phase == v1alpha1.PhaseParking || copying(m)
}

func copying(m *migration) bool { return m.Status.Phase == v1alpha1.PhaseCopying }

func target(m *migration) string { return cmp.Or(m.Status.TargetNode, m.Spec.TargetNode) }

// Wait returns what m has to wait for, or nil. all may hold an older version of m.
// Nil holds only if all is current, and until another migration passes a gate.
func Wait(m *migration, all []migration, limits Limits) *v1alpha1.Problem {
	if !readyToSchedule(m) && !readyToCopy(m) {
		return nil
	}
	holds, waits := underWay, readyToSchedule
	if readyToCopy(m) {
		// It has its other places, and its target's agent has reserved its space.
		holds, waits = copying, readyToCopy
		limits = Limits{Nodes: map[string]*v1alpha1.MigrationNode{
			target(m): {Status: v1alpha1.MigrationNodeStatus{Limits: v1alpha1.MigrationLimits{Incoming: limits.of(target(m)).Incoming}}},
		}}
	}
	taken := places{limits: limits, outgoing: map[string]int32{}, incoming: map[string]int32{}, staged: map[string]int64{}}
	var ahead []*migration
	for i := range all {
		switch other := &all[i]; {
		case other.UID == m.UID:
		case holds(other):
			taken.claimNodes(other)
			taken.cluster++
		case waits(other) && !heldBack(other) && other.DeletionTimestamp == nil && order(other, m) < 0:
			ahead = append(ahead, other)
		}
	}
	// One that waits keeps its turn on its nodes, so none starves. It keeps none
	// in the cluster while a node holds it up, so one drain does not stop all others.
	slices.SortFunc(ahead, order)
	for _, other := range ahead {
		if taken.nodeBusy(other) == nil {
			taken.cluster++
		}
		taken.claimNodes(other)
	}
	return cmp.Or(taken.nodeBusy(m), taken.clusterBusy())
}

// order is by creation. The API server keeps whole seconds of that, so within one it is by who waited first.
func order(a, b *migration) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(queuedSince(a), queuedSince(b)), cmp.Compare(a.UID, b.UID))
}

func queuedSince(m *migration) int64 {
	if since := m.Status.Ledger.QueuedSince; since != nil {
		return since.UnixMicro()
	}
	return math.MaxInt64
}
