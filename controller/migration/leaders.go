package migration

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
)

// leadership looks up the group of a pod that is about to move.
func (r *Reconciler) leadership(ctx context.Context, migration *v1alpha1.PodMigration, pod *corev1.Pod) (found observed.Leadership, err error) {
	name := migration.Status.Ledger.LeaderGroup
	var members corev1.PodList
	var migrations v1alpha1.PodMigrationList
	group, err := get[v1alpha1.LeaderGroup](ctx, r.api, pod.Namespace, v1alpha1.LeaderGroupName(name))
	err = errors.Join(err,
		r.api.List(ctx, &members, client.InNamespace(pod.Namespace), client.MatchingLabels{v1alpha1.LabelLeaderGroup: name}),
		r.cache.List(ctx, &migrations, client.InNamespace(pod.Namespace), client.UnsafeDisableDeepCopy))
	if group == nil || err != nil {
		return found, err
	}
	found = observed.Leadership{LeaderGroupStatus: group.Status, Alone: len(members.Items) < 2}
	for _, member := range members.Items {
		if member.UID != pod.UID && member.Spec.NodeName == pod.Spec.NodeName {
			found.FollowerHere = member.Name
		}
	}
	for i := range migrations.Items {
		if other := &migrations.Items[i]; other.UID != migration.UID && other.Moving() && !other.Status.InStore() && other.Status.Ledger.LeaderGroup == name {
			found.Alone = false // A sequential move has a moment without a pod.
			if other.Status.SourceNode == pod.Spec.NodeName {
				found.FollowerLeaving = other.Spec.PodName
			}
		}
	}
	return found, nil
}
