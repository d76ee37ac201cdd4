package identity

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"drover.dev/drover/api/v1alpha1"
)

// tokenLifetime is how long the API server accepts the token of a deleted pod whose object is still there.
// client-go reads the file again at least every 50 seconds.
const tokenLifetime = time.Minute

// Tokens keeps the token that a moved program has cached valid, by keeping the old pod's object.
type Tokens struct{ API client.Client }

func holdsToken(status *v1alpha1.PodMigrationStatus) bool {
	return status.Ledger.APIClient && !status.Ledger.Sequence.KeepName
}

// Hold comes before each action of a migration. pod is the old one, or nil.
func (t Tokens) Hold(ctx context.Context, m *v1alpha1.PodMigration, pod *corev1.Pod) error {
	switch status := &m.Status; {
	case pod == nil || !status.Ledger.APIClient || m.Spec.DryRun:
	case !holdsToken(status) || status.Strategy != v1alpha1.StrategyLive:
		return t.change(ctx, pod, controllerutil.RemoveFinalizer) // An earlier attempt may have held it.
	case pod.DeletionTimestamp == nil && (status.Phase == v1alpha1.PhaseCopying || status.Phase == v1alpha1.PhaseFinishing):
		return t.change(ctx, pod, controllerutil.AddFinalizer)
	}
	return nil
}

// Release is for a migration that has ended. It reports whether the old pod is free to go, and must be repeated until then.
func (t Tokens) Release(ctx context.Context, m *v1alpha1.PodMigration) (released bool, err error) {
	if !m.Status.Ledger.APIClient || m.Spec.DryRun {
		return true, nil
	}
	pod := &corev1.Pod{}
	if err := t.API.Get(ctx, client.ObjectKey{Namespace: m.Namespace, Name: m.Spec.PodName}, pod); err != nil || pod.UID != m.Status.SourcePodUID {
		return true, client.IgnoreNotFound(err)
	}
	if deleted := pod.DeletionTimestamp; deleted != nil && m.Status.FrozenMilliseconds > 0 && holdsToken(&m.Status) && time.Since(deleted.Time) < tokenLifetime {
		return false, nil
	}
	return true, t.change(ctx, pod, controllerutil.RemoveFinalizer)
}

func (t Tokens) change(ctx context.Context, pod *corev1.Pod, finalizers func(client.Object, string) bool) error {
	before, after := pod.DeepCopy(), pod.DeepCopy()
	if before.UID = ""; !finalizers(after, v1alpha1.TokenFinalizer) {
		return nil
	}
	return client.IgnoreNotFound(t.API.Patch(ctx, after, client.StrategicMergeFrom(before)))
}
