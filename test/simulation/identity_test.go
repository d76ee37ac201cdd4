package simulation

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
)

// dependents hands over the one object that the old pod owns.
type dependents struct{ *program }

func (dependents) Check(context.Context, *corev1.Pod) (*v1alpha1.Problem, error) { return nil, nil }

func (d dependents) ToMigration(ctx context.Context, m *v1alpha1.PodMigration) error {
	return d.handOver(ctx, m.UID, m.Status.SourcePodUID)
}

func (d dependents) ToSource(ctx context.Context, m *v1alpha1.PodMigration) error {
	return d.handOver(ctx, m.Status.SourcePodUID, m.UID)
}

func (d dependents) ToReplacement(ctx context.Context, m *v1alpha1.PodMigration) error {
	return d.handOver(ctx, m.Status.TargetPodUID, m.Status.SourcePodUID, m.UID)
}

func (d dependents) handOver(ctx context.Context, to types.UID, from ...types.UID) error {
	return d.try(ctx, "hand over what the pod owns", fails|unanswered, func(fate mishap) error {
		if fate == fails || d.api.outages > 0 {
			return errMishap
		} else if slices.Contains(from, d.dependentOwner) {
			d.dependentOwner = to
		}
		if fate != 0 {
			return errMishap
		}
		return nil
	})
}

// dependentIsOrphan reports whether the garbage collector would delete it.
func (w *world) dependentIsOrphan() bool {
	if w.dependentOwner == migrationUID {
		return w.api.migration == nil
	}
	return slices.ContainsFunc(w.pods, func(p *pod) bool { return p.uid == w.dependentOwner && p.object == nil })
}

// staysKnown holds that the pod which has the program has what that owned, and its name where that is to be kept.
func staysKnown(w *world) string {
	i := slices.IndexFunc(w.pods, func(p *pod) bool { return p.first() == running && p.original && !p.deleted() && !p.harmed })
	switch {
	case i < 0 || w.status.Strategy == v1alpha1.StrategyHandoff:
	case w.pods[i].name != w.old().name && (w.owner == "StatefulSet" || w.store != ""):
		return "the program has lost its pod's name"
	case w.dependentOwner == "" && w.old().harmed:
		// The old pod was removed before the controller could act.
	case w.dependentOwner != w.pods[i].uid:
		return "the program's pod does not own what it did"
	}
	return ""
}
