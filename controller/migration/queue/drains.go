package queue

import (
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

// DrainWait holds a NodeDrain to its concurrency, if that has asked for all its moves at once.
func (q Queue) DrainWait(m *migration) *v1alpha1.Problem {
	drain := metav1.GetControllerOfNoCopy(m)
	limit, err := strconv.Atoi(m.Annotations[v1alpha1.AnnotationDrainConcurrency])
	if drain == nil || err != nil || !Beginning(m) {
		return nil
	}
	sibling := func(other *migration) bool {
		owner := metav1.GetControllerOfNoCopy(other)
		return owner != nil && owner.UID == drain.UID
	}
	moving := q.others(m, func(other *migration) bool {
		return sibling(other) && other.Status.TargetPod != "" && other.TakesDrainPlace()
	})
	waiting := append(q.others(m, func(other *migration) bool { return sibling(other) && Beginning(other) && !heldBack(other) }), m)
	q.inTurn(waiting, moving)
	if len(moving)+slices.Index(waiting, m) < limit {
		return nil
	}
	return v1alpha1.Problemf(v1alpha1.ReasonSourceBusy, "NodeDrain %s moves %d at a time (spec.concurrency)", drain.Name, limit)
}
