package migration

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/observed"
)

// secondRoom reports whether the node of an interim pod would take another like it.
func secondRoom(ctx context.Context, api client.Reader, world observed.World) (bool, error) {
	node := world.Replacement.Spec.NodeName
	residents, err := podsOn(ctx, api, node)
	return world.Cluster.Admits(node, world.Replacement, residents), err
}

// lodge prepares the old pod's deletion. Its owners get nothing yet, since the interim pod lacks the name.
func (r *Reconciler) lodge(ctx context.Context, migration *v1alpha1.PodMigration, source *corev1.Pod) error {
	if err := r.dependents.ToReplacement(ctx, migration); err != nil || source == nil {
		return err
	}
	return release(ctx, r.api, migration, source)
}

// secondOf returns the migration that is to give the pod its name back, or nil.
func secondOf(ctx context.Context, api client.Reader, first *v1alpha1.PodMigration) (*v1alpha1.PodMigration, error) {
	return get[v1alpha1.PodMigration](ctx, api, first.Namespace, first.Status.Ledger.Rename.Migration)
}

// firstOf returns the migration that has asked for this one, or nil.
func firstOf(ctx context.Context, api client.Reader, second *v1alpha1.PodMigration) (*v1alpha1.PodMigration, error) {
	first, err := get[v1alpha1.PodMigration](ctx, api, second.Namespace, metav1.GetControllerOfNoCopy(second).Name)
	if !plan.Ordered(second, first) {
		return nil, err
	}
	return first, nil
}
