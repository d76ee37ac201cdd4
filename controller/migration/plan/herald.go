package plan

import (
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/steps"
	"drover.dev/drover/controller/replacement"
)

// herald has the target's kubelet report the pod's disks before the pause. It only saves time, so nothing here fails a move.
type herald struct{ *steps.Move }

// tend reports whether it has taken the decision.
func (h herald) tend() bool {
	record := &h.Ledger.Herald
	if record.Awaited {
		record.Heard = h.heard()
		record.Awaited = !record.Heard && h.needed() && h.mayWait()
	}
	switch {
	case record.Pod != "" && !h.needed():
		record.Awaited, h.Action = false, action.DismissHerald
	case record.SentAt == nil && h.beforeCopy() && h.needed() && h.Source != nil && !h.Cancelled():
		record.Pod = replacement.Name(h.Migration, h.Source) + "-herald"
		h.Action, h.Pod = action.SendHerald, replacement.Herald(h.Migration, h.Source, *record)
	default:
		return false
	}
	return true
}

func (h herald) sent(admitted bool) {
	record := &h.Ledger.Herald
	record.SentAt = new(metav1.NewMicroTime(h.Now))
	record.Awaited = admitted && h.mayWait()
}

// dismissed lets a standby whose call is withdrawn have a herald for the next.
func (h herald) dismissed() {
	if h.Ledger.Herald.Pod = ""; h.Migration.StandsBy() {
		h.Ledger.Herald = v1alpha1.Herald{}
	}
}

// beforeCopy reports whether the source is yet to look whether a herald is awaited.
func (h herald) beforeCopy() bool {
	return h.Status.Phase == v1alpha1.PhaseParking || h.Status.Phase == v1alpha1.PhaseStandby
}

func (h herald) needed() bool {
	switch h.Status.Phase {
	case v1alpha1.PhaseParking, v1alpha1.PhaseStandby, v1alpha1.PhaseCopying:
		return len(h.Ledger.Disks) > 0 && !h.Migration.StandsBy() && !h.Ledger.Standby.FailingOver
	case v1alpha1.PhaseReplacing:
		// The scheduler would hold such a claim against the replacement.
		if slices.ContainsFunc(h.Ledger.Disks, func(disk v1alpha1.Disk) bool { return disk.OnePod }) {
			return h.Source != nil
		}
		// The kubelet forgets its report if no pod of its wants the disk.
		return h.Ledger.Sequence.Tries == 1 && (h.Replacement == nil || h.Replacement.Status.StartTime == nil)
	}
	return false
}

func (h herald) heard() bool {
	node := h.Cluster.Nodes[h.Status.TargetNode]
	return node != nil && !slices.ContainsFunc(h.Ledger.Disks, func(disk v1alpha1.Disk) bool { return !slices.Contains(node.Status.VolumesInUse, disk.UniqueName()) })
}

// mayWait leaves a move that is short of time all that it has.
func (h herald) mayWait() bool {
	const shortOfTime = time.Minute
	due := h.Migration.Due()
	if h.Ledger.Standby.Call != nil && h.Caller != nil {
		due = h.Caller.Due()
	}
	return h.Now.Before(h.Ledger.Herald.SentAt.Add(v1alpha1.HeraldPatience)) && h.Status.Deadline.Sub(h.Now) > v1alpha1.HeraldPatience &&
		(due.IsZero() || due.Sub(h.Now) > shortOfTime)
}
