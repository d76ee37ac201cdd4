package migration

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/replacement"
)

// observeStandby adds what a standby and the moves of its pod know of each other, and the pod's policy where that is needed.
func (r *Reconciler) observeStandby(ctx context.Context, world *observed.World) (err error) {
	m := world.Migration
	switch status := &m.Status; {
	case status.Delegates():
		world.Standby, err = get[v1alpha1.PodMigration](ctx, r.api, m.Namespace, status.Standby)
	case status.Ledger.Standby.Call != nil:
		world.Caller, err = get[v1alpha1.PodMigration](ctx, r.api, m.Namespace, status.Ledger.Standby.Call.Name)
	case m.Spec.Standby != "":
		var others v1alpha1.PodMigrationList
		err = r.cache.List(ctx, &others, client.InNamespace(m.Namespace), client.UnsafeDisableDeepCopy)
		if i := slices.IndexFunc(others.Items, func(other v1alpha1.PodMigration) bool { return other.Moving() && other.Status.Standby == m.Name }); i >= 0 {
			world.Caller = &others.Items[i]
		}
	case status.Phase == v1alpha1.PhasePending && world.Source != nil:
		standby, err := get[v1alpha1.PodMigration](ctx, r.api, m.Namespace, v1alpha1.StandbyName(world.Source))
		if standby != nil && standby.Spec.Standby != "" && standby.Status.SourcePodUID != "" && !standby.Status.Over() {
			world.Standby = standby
		}
		return err
	}
	if err == nil && m.Spec.Standby != "" && world.Source != nil {
		world.Policy, err = PolicyOf(ctx, r.cache, world.Source)
	}
	return err
}

// Related returns the standby that a migration names, or the migration that a standby carries out.
func Related(_ context.Context, object client.Object) []reconcile.Request {
	m := object.(*v1alpha1.PodMigration)
	if name := cmp.Or(m.Status.Standby, m.PublicName()); name != m.Name {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: m.Namespace, Name: name}}}
	}
	return nil
}

// awaitsCaller reports whether the migration that a standby has carried out is yet to learn the outcome.
func awaitsCaller(ctx context.Context, api client.Reader, standby *v1alpha1.PodMigration) (bool, error) {
	call := standby.Status.Ledger.Standby.Call
	if call == nil {
		return false, nil
	}
	caller, err := get[v1alpha1.PodMigration](ctx, api, standby.Namespace, call.Name)
	return caller != nil && caller.UID == call.UID && caller.Status.Delegates() && !caller.Status.Over(), err
}

func catchUp(ctx context.Context, api client.Client, world observed.World) error {
	if world.Migration.Status.Sequential {
		return nil // Nothing is restored into a placeholder.
	}
	return patchPod(ctx, api, world.Replacement, func(pod *corev1.Pod) {
		replacement.CatchUp(pod, world.Source, world.Migration.Status.Ledger.Standby.Copied)
		replacement.StandBy(pod)
	})
}

func enlist(ctx context.Context, api client.Client, standby *corev1.Pod) error {
	labelled := standby.DeepCopy()
	replacement.GiveLabelsBack(labelled)
	heedless, err := serviceLabels(ctx, api, labelled, true)
	if err != nil {
		return err
	}
	return patchPod(ctx, api, standby, func(pod *corev1.Pod) {
		if replacement.GiveLabelsBack(pod); len(heedless) > 0 {
			replacement.Withhold(pod, heedless)
		}
	})
}
