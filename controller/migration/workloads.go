package migration

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
)

// controllerOf returns the controlling owner, or nil if that is gone or of another kind.
func controllerOf[T any, P object[T]](ctx context.Context, api client.Reader, namespace string, owners []metav1.OwnerReference, kind schema.GroupKind) (P, error) {
	if owner, its := preflight.Controller(owners); its == kind {
		return get[T, P](ctx, api, namespace, owner.Name)
	}
	return nil, nil
}

// recreates reports whether the pod is of a Deployment with the Recreate strategy.
func recreates(ctx context.Context, api client.Reader, pod *corev1.Pod) (bool, error) {
	set, err := controllerOf[appsv1.ReplicaSet](ctx, api, pod.Namespace, pod.OwnerReferences, preflight.KindReplicaSet)
	if set == nil {
		return false, err
	}
	deployment, err := controllerOf[appsv1.Deployment](ctx, api, pod.Namespace, set.OwnerReferences, preflight.KindDeployment)
	return deployment != nil && deployment.Spec.Strategy.Type == appsv1.RecreateDeploymentStrategyType, err
}

// replicas returns how many pods their controller wants running, if it is one that Drover can ask.
func replicas(ctx context.Context, api client.Reader, namespace string, owners []metav1.OwnerReference) (wanted int32, known bool, err error) {
	set, setErr := controllerOf[appsv1.ReplicaSet](ctx, api, namespace, owners, preflight.KindReplicaSet)
	if set != nil {
		return ptr.Deref(set.Spec.Replicas, 1), true, nil
	}
	job, err := controllerOf[batchv1.Job](ctx, api, namespace, owners, preflight.KindJob)
	if job == nil {
		return 0, false, errors.Join(setErr, err)
	}
	wanted = ptr.Deref(job.Spec.Parallelism, 1)
	if completions := job.Spec.Completions; completions != nil {
		wanted = min(wanted, *completions-job.Status.Succeeded)
	}
	return wanted, true, nil
}

// rollout describes the revision that the pod's StatefulSet would recreate it with, if that is another.
func rollout(ctx context.Context, api client.Reader, pod *corev1.Pod) (string, error) {
	set, err := controllerOf[appsv1.StatefulSet](ctx, api, pod.Namespace, pod.OwnerReferences, preflight.KindStatefulSet)
	if set == nil {
		return "", err
	}
	if set.Status.ObservedGeneration < set.Generation {
		return "", errors.New("StatefulSet " + set.Name + " has changed, and its controller has not seen that yet")
	}
	if rolling := set.Spec.UpdateStrategy.RollingUpdate; rolling != nil {
		ordinal, err := strconv.Atoi(pod.Labels[appsv1.PodIndexLabel])
		if first := ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start; err == nil && int32(ordinal)-first < ptr.Deref(rolling.Partition, 0) {
			return "", nil
		}
	}
	if pod.Labels[appsv1.StatefulSetRevisionLabel] == set.Status.UpdateRevision {
		return "", nil
	}
	return "revision " + set.Status.UpdateRevision + " of StatefulSet " + set.Name, nil
}

// rolloutOver describes the revision for which the pod's StatefulSet would delete the stored pod, once that had taken its place.
func rolloutOver(ctx context.Context, api client.Reader, pod, stored *corev1.Pod) (string, error) {
	set, err := controllerOf[appsv1.StatefulSet](ctx, api, pod.Namespace, pod.OwnerReferences, preflight.KindStatefulSet)
	if set == nil || stored == nil || set.Spec.UpdateStrategy.Type == appsv1.OnDeleteStatefulSetStrategyType {
		return "", err
	}
	restored := pod.DeepCopy()
	restored.Labels = stored.Labels
	return rollout(ctx, api, restored)
}

// successor returns a pod that a deleted pod's controller has made since, and that no other handoff has claimed.
func successor(ctx context.Context, api client.Reader, pod *corev1.Pod) (*corev1.Pod, error) {
	owner, kind := preflight.Controller(pod.OwnerReferences)
	if kind.Empty() || pod.DeletionTimestamp == nil {
		return nil, nil
	}
	var pods corev1.PodList
	var migrations v1alpha1.PodMigrationList
	if err := errors.Join(api.List(ctx, &pods, client.InNamespace(pod.Namespace)), api.List(ctx, &migrations, client.InNamespace(pod.Namespace))); err != nil {
		return nil, err
	}
	deletedAt := pod.DeletionTimestamp.Add(-time.Duration(ptr.Deref(pod.DeletionGracePeriodSeconds, 0)) * time.Second)
	candidates := slices.DeleteFunc(pods.Items, func(other corev1.Pod) bool {
		sibling, _ := preflight.Controller(other.OwnerReferences)
		return sibling.UID != owner.UID || other.DeletionTimestamp != nil || other.CreationTimestamp.Time.Before(deletedAt) ||
			other.Annotations[batchv1.JobCompletionIndexAnnotation] != pod.Annotations[batchv1.JobCompletionIndexAnnotation] ||
			slices.ContainsFunc(migrations.Items, func(m v1alpha1.PodMigration) bool { return m.Status.TargetPodUID == other.UID })
	})
	if len(candidates) == 0 {
		return nil, nil
	}
	return new(slices.MaxFunc(candidates, func(a, b corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })), nil
}

// workloadOf follows a ReplicaSet to its own controller.
func workloadOf(ctx context.Context, api client.Reader, pod *corev1.Pod) (*v1alpha1.Workload, error) {
	owner := metav1.GetControllerOfNoCopy(pod)
	set, err := controllerOf[appsv1.ReplicaSet](ctx, api, pod.Namespace, pod.OwnerReferences, preflight.KindReplicaSet)
	if set != nil {
		owner = cmp.Or(metav1.GetControllerOfNoCopy(set), owner)
	} else if owner == nil {
		return &v1alpha1.Workload{APIVersion: "v1", Kind: "Pod", Name: pod.Name, PodUID: pod.UID}, nil
	}
	return &v1alpha1.Workload{APIVersion: owner.APIVersion, Kind: owner.Kind, Name: owner.Name, UID: owner.UID, PodUID: pod.UID}, err
}

// PolicyOf returns the MigrationPolicy that counts for the pod, or nil.
func PolicyOf(ctx context.Context, api client.Reader, pod *corev1.Pod) (*v1alpha1.AppliedPolicy, error) {
	var policies v1alpha1.MigrationPolicyList
	err := api.List(ctx, &policies, client.InNamespace(pod.Namespace))
	return v1alpha1.PolicyFor(pod, policies.Items), err
}
