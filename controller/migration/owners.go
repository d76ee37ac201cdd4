package migration

import (
	"context"
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// swapOwners releases the old pod and then has the replacement adopted, so that
// their controller never has both to choose from. The old pod goes to the
// migration in the same write: as an orphan it would be adopted again.
//
// The reservation keeps the controller from making a spare in between. If that has lapsed,
// the controller drops its spare once it has one pod too many, provided that it is not yet running.
func (r *Reconciler) swapOwners(ctx context.Context, world observed.World) error {
	migration, source := world.Migration, world.Source
	ledger := &migration.Status.Ledger
	if migration.Status.Strategy == v1alpha1.StrategyLive || migration.Status.Checkpoint != nil {
		if err := r.dependents.ToReplacement(ctx, migration); err != nil {
			return err
		}
	}
	released := source == nil || metav1.IsControlledBy(source, migration)
	if (released || source.DeletionTimestamp != nil) && !migration.Status.Sequential && !migration.Status.ViaInterim() && !migration.Renames() {
		// The gap did not begin just now, so a spare has had time to start.
		since := ledger.Since.Time
		if source == nil || source.DeletionTimestamp != nil {
			since = world.Replacement.CreationTimestamp.Time
		}
		if err := discardRunningSpare(ctx, r.api, ledger, world.Replacement, metav1.NewTime(since)); err != nil {
			return err
		}
	}
	if !released {
		if err := release(ctx, r.api, migration, source); err != nil {
			return err
		}
	}
	return patchPod(ctx, r.api, world.Replacement, func(pod *corev1.Pod) {
		replacement.GiveLabelsBack(pod)
		giveToOwners(pod, ledger)
		if _, kind := preflight.Controller(ledger.Owners); kind == preflight.KindReplicaSet {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, corev1.PodDeletionCost, replacement.HighestDeletionCost)
		}
	})
}

// release gives the old pod to the migration, so that its owners do not count its end.
func release(ctx context.Context, api client.Client, migration *v1alpha1.PodMigration, source *corev1.Pod) error {
	return client.IgnoreNotFound(patchPod(ctx, api, source, func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{replacement.Owner(migration)}
		controllerutil.RemoveFinalizer(pod, batchv1.JobTrackingFinalizer)
	}))
}

// returnSource gives the old pod of a handoff back to its owners and its Services.
func returnSource(ctx context.Context, api client.Client, world observed.World) error {
	ledger := &world.Migration.Status.Ledger
	if pod := world.Replacement; pod != nil && pod.DeletionTimestamp == nil {
		if err := discard(ctx, api, pod); err != nil {
			return err
		}
	}
	source := world.Source.DeepCopy()
	restoreLabels := func(pod *corev1.Pod) {
		for key, value := range ledger.Labels {
			metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value)
		}
	}
	restoreLabels(source)
	if err := discardRunningSpare(ctx, api, ledger, source, *world.Migration.Status.StartTime); err != nil {
		return err
	}
	return patchPod(ctx, api, world.Source, func(pod *corev1.Pod) {
		restoreLabels(pod)
		giveToOwners(pod, ledger)
	})
}

func giveToOwners(pod *corev1.Pod, ledger *v1alpha1.Ledger) {
	pod.OwnerReferences = slices.Clone(ledger.Owners)
	if _, kind := preflight.Controller(ledger.Owners); kind == preflight.KindJob {
		controllerutil.AddFinalizer(pod, batchv1.JobTrackingFinalizer)
	}
}

func restoreDeletionCost(pod *corev1.Pod, ledger *v1alpha1.Ledger) {
	if pod.Annotations[corev1.PodDeletionCost] != replacement.HighestDeletionCost {
		return
	}
	pod.Annotations[corev1.PodDeletionCost] = ledger.DeletionCost
	if ledger.DeletionCost == "" {
		delete(pod.Annotations, corev1.PodDeletionCost)
	}
}

// discardRunningSpare deletes the newest pod that the owner has made since the
// given time, if it runs and the owner has no room for the keeper beside it. The owner makes a pending one instead.
func discardRunningSpare(ctx context.Context, api client.Client, ledger *v1alpha1.Ledger, keeper *corev1.Pod, since metav1.Time) error {
	owner, kind := preflight.Controller(ledger.Owners)
	if kind.Empty() {
		return nil
	}
	var pods corev1.PodList
	if err := api.List(ctx, &pods, client.InNamespace(keeper.Namespace)); err != nil {
		return err
	}
	since = since.Rfc3339Copy()
	var spare *corev1.Pod
	var siblings int32
	for i := range pods.Items {
		pod := &pods.Items[i]
		sibling, _ := preflight.Controller(pod.OwnerReferences)
		if sibling.UID != owner.UID || pod.UID == keeper.UID || pod.DeletionTimestamp != nil || preflight.Finished(pod) {
			continue
		}
		siblings++
		if pod.CreationTimestamp.Before(&since) || replacement.IsReplacement(pod) ||
			pod.Annotations[batchv1.JobCompletionIndexAnnotation] != keeper.Annotations[batchv1.JobCompletionIndexAnnotation] {
			continue
		}
		if spare == nil || spare.CreationTimestamp.Before(&pod.CreationTimestamp) {
			spare = pod
		}
	}
	if spare == nil || spare.Status.Phase != corev1.PodRunning {
		return nil
	}
	// An index is one pod's alone.
	if !metav1.HasAnnotation(keeper.ObjectMeta, batchv1.JobCompletionIndexAnnotation) {
		if wanted, known, err := replicas(ctx, api, keeper.Namespace, ledger.Owners); !known || siblings < wanted {
			return err
		}
	}
	return discard(ctx, api, spare)
}

// discard deletes a pod without its Job, if it has one, counting a failure.
func discard(ctx context.Context, api client.Client, pod *corev1.Pod) error {
	if controllerutil.ContainsFinalizer(pod, batchv1.JobTrackingFinalizer) {
		if err := patchPod(ctx, api, pod, func(pod *corev1.Pod) { controllerutil.RemoveFinalizer(pod, batchv1.JobTrackingFinalizer) }); err != nil {
			return client.IgnoreNotFound(err)
		}
	}
	return deletePod(ctx, api, pod)
}
