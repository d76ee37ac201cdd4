package migration

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
)

// showEviction has the descheduler count the old pod against its limits while an eviction waits for it, also in its later runs.
func showEviction(ctx context.Context, api client.Client, migration *v1alpha1.PodMigration, pod *corev1.Pod) error {
	if pod == nil || pod.DeletionTimestamp != nil || migration.Annotations[v1alpha1.AnnotationEvictedUID] != string(pod.UID) ||
		!metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationEvictsInBackground) || metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationEvictionInProgress) {
		return nil
	}
	return annotateForDescheduler(ctx, api, pod, func(pod *corev1.Pod) { pod.Annotations[v1alpha1.AnnotationEvictionInProgress] = migration.Name })
}

// endEviction lets the descheduler ask again for a pod that has stayed.
func endEviction(ctx context.Context, api client.Client, migration *v1alpha1.PodMigration) error {
	if !metav1.HasAnnotation(migration.ObjectMeta, v1alpha1.AnnotationEvictedUID) {
		return nil
	}
	pod, err := get[corev1.Pod](ctx, api, migration.Namespace, migration.Spec.PodName)
	if pod == nil || pod.DeletionTimestamp != nil || pod.Annotations[v1alpha1.AnnotationEvictionInProgress] != migration.Name {
		return err
	}
	return annotateForDescheduler(ctx, api, pod, func(pod *corev1.Pod) { delete(pod.Annotations, v1alpha1.AnnotationEvictionInProgress) })
}

// annotateForDescheduler lets no policy against the annotation hold a move up.
func annotateForDescheduler(ctx context.Context, api client.Client, pod *corev1.Pod, change func(*corev1.Pod)) error {
	err := patchPod(ctx, api, pod, change)
	if apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) {
		log.FromContext(ctx).Error(err, "Cannot annotate a pod for the descheduler", "pod", pod.Name)
		return nil
	}
	return client.IgnoreNotFound(err)
}
