package cluster

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/kubelet-plugin/attempt"
)

// standbyInterval is how soon a pod that has no standby, or has lost it, gets one asked for.
const standbyInterval = 2 * time.Second

// AskForStandbys creates the PodMigration of each standby that a pod of this node should have, until ctx ends. The
// controller watches no pod that is not moving, so only its node can tell.
func (c *Cluster) AskForStandbys(ctx context.Context) error {
	informer, err := c.policies.GetInformer(ctx, &v1alpha1.MigrationPolicy{})
	if err != nil {
		return err
	}
	go func() { _ = c.policies.Start(ctx) }() // It fails only if it was started before.
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		var pods corev1.PodList
		var policies v1alpha1.MigrationPolicyList
		if !c.synced.Load() || c.caches[attempt.Source].List(ctx, &pods, client.UnsafeDisableDeepCopy) != nil ||
			informer.HasSynced() && c.policies.List(ctx, &policies, client.UnsafeDisableDeepCopy) != nil {
			return
		}
		for i := range pods.Items {
			m := standbyFor(&pods.Items[i], policies.Items)
			if m == nil || c.Migration(attempt.Source, client.ObjectKeyFromObject(m)) != nil {
				continue
			}
			if err := c.api.Create(ctx, m); client.IgnoreAlreadyExists(err) != nil && !apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
				log.FromContext(ctx).Error(err, "Failed to ask for a standby", "pod", m.Namespace+"/"+m.Spec.PodName)
			}
		}
	}, standbyInterval)
	return nil
}

// standbyFor returns nil for a pod that wants none, or is not settled here.
func standbyFor(pod *corev1.Pod, policies []v1alpha1.MigrationPolicy) *v1alpha1.PodMigration {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "PodMigration" || preflight.OfItsNode(pod) ||
		pod.DeletionTimestamp != nil || pod.Status.Phase != corev1.PodRunning || metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationAwaitRestore) {
		return nil
	}
	mode, err := v1alpha1.StandbyOf(v1alpha1.PolicyFor(pod, policies).Govern(pod))
	if err != nil {
		mode = v1alpha1.StandbyWarm // The controller then says what is wrong.
	} else if mode == "" {
		return nil
	}
	return &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: v1alpha1.StandbyName(pod)},
		Spec:       v1alpha1.PodMigrationSpec{PodName: pod.Name, Standby: mode},
	}
}
