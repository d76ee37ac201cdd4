package eviction

import (
	"slices"

	"drover.dev/drover/api/v1alpha1"
)

// Bequest returns the migration by which the program of a deleted pod runs on under another name on the same node, if that is
// being drained. A drain lists its pods once, and would take the old name's absence for the program's. So the heir is judged instead.
func (c Case) Bequest() *v1alpha1.PodMigration {
	return c.find(func(m *v1alpha1.PodMigration) bool {
		s := &m.Status
		left := m.Spec.PodName == c.Name && (c.Pod == nil || c.Pod.DeletionTimestamp != nil && c.Pod.UID == s.SourcePodUID)
		resumed := s.TargetPodUID != "" && (s.Phase == v1alpha1.PhaseFinishing || s.Phase.Final() && s.Ledger.UndoneFrom == "")
		return left && resumed && s.TargetPod != c.Name && s.TargetNode == s.SourceNode && c.Queue.Cluster.Leaving(s.SourceNode) != ""
	})
}

// Inherits takes the case of a bequest's target. It reports whether the program may still be on that node.
func (c Case) Inherits(bequest *v1alpha1.PodMigration) bool {
	if c.Pod == nil || slices.ContainsFunc(c.Migrations, c.moves) {
		return true
	}
	brought := c.find(func(m *v1alpha1.PodMigration) bool { return m.Status.TargetPodUID == c.Pod.UID })
	return brought != nil && c.Pod.Spec.NodeName == bequest.Status.TargetNode
}

// timesWithoutRoom counts the moves in a row, up to last, that have brought the program back for that.
func (c Case) timesWithoutRoom(last *v1alpha1.PodMigration) (times int) {
	for ; last != nil && last.Status.LostItsRoom() && times < v1alpha1.MaxMovesForRoom; times++ {
		pod := last.Status.SourcePodUID
		last = c.find(func(m *v1alpha1.PodMigration) bool { return m.Status.TargetPodUID == pod })
	}
	return times
}

func (c Case) find(matches func(*v1alpha1.PodMigration) bool) *v1alpha1.PodMigration {
	for i := range c.Migrations {
		if m := &c.Migrations[i]; matches(m) {
			return m
		}
	}
	return nil
}
