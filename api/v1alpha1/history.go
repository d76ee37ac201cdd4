package v1alpha1

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// AnnotationRequestedBy on a PodMigration or a NodeDrain names the user who asked for it, or for the eviction or the drain behind it.
const AnnotationRequestedBy = "drover.dev/requested-by"

// Workload is what a pod belongs to: its Deployment or other controller, or else the pod itself.
type Workload struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	// UID is empty for a pod without a controller.
	// +optional
	UID types.UID `json:"uid,omitempty"`
	// PodUID is that of the pod which had the name when the migration began.
	PodUID types.UID `json:"podUID"`
}

// Moved reports whether the migration has put another pod in the place of its own.
func (m *PodMigration) Moved() bool {
	return m.Status.Phase == PhaseSucceeded && m.Status.TargetPod != "" && !m.Spec.DryRun
}

// History returns the migrations of one pod under all the names that moves have given it, the oldest first. All must be
// of one namespace. Dry runs are left out, and so are those that do the work of another.
func History(all []PodMigration, pod string) (found []PodMigration) {
	byName := map[string][]*PodMigration{}
	for i := range all {
		if m := &all[i]; m.Counts() {
			byName[m.Spec.PodName] = append(byName[m.Spec.PodName], m)
			byName[m.Status.TargetPod] = append(byName[m.Status.TargetPod], m)
		}
	}
	delete(byName, "")
	seen := map[*PodMigration]bool{}
	for names := []string{pod}; len(names) > 0; names = names[1:] {
		for _, m := range byName[names[0]] {
			if !seen[m] {
				seen[m], found, names = true, append(found, *m), append(names, m.Spec.PodName, m.Status.TargetPod)
			}
		}
		delete(byName, names[0])
	}
	slices.SortStableFunc(found, func(a, b PodMigration) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return found
}

// Departure returns the last move of a pod that has another name since, or nil.
func Departure(all []PodMigration, pod string) (last *PodMigration) {
	for _, m := range History(all, pod) {
		if m.Moved() {
			last = &m
		}
	}
	if last == nil || last.Status.TargetPod == pod {
		return nil
	}
	return last
}

// Whereabouts says where the migration has left the pod that once had the name.
func (m *PodMigration) Whereabouts(pod string) *Problem {
	return Problemf(ReasonPodMoved, "pod %s has already moved, and is now pod %s on node %s (PodMigration %s)", pod, m.Status.TargetPod, m.Status.TargetNode, m.Name)
}
