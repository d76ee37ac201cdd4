package migration

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
)

// shelter is for a pod that may go at any moment, with its node or for a commit on the stock runtime. That must neither take along what it
// owns, nor count as its Job's failure.
func (r *Reconciler) shelter(ctx context.Context, world observed.World) error {
	m, source := world.Migration, world.Source
	if err := r.dependents.ToMigration(ctx, m); err != nil {
		return err
	} else if _, kind := preflight.Controller(m.Status.Ledger.Owners); kind != preflight.KindJob || source.DeletionTimestamp != nil {
		return nil
	}
	return release(ctx, r.api, m, source)
}

func (r *Reconciler) unshelter(ctx context.Context, world observed.World) error {
	m, source := world.Migration, world.Source
	if m.Status.Ledger.Standby.InDoubtSince != nil && source != nil && source.DeletionTimestamp == nil && metav1.IsControlledBy(source, m) {
		// The reservation lapses if the controller is away for long.
		ledger := &m.Status.Ledger
		if err := discardRunningSpare(ctx, r.api, ledger, source, metav1.NewTime(ledger.Standby.InDoubtSince.Time)); err != nil {
			return err
		}
		if err := patchPod(ctx, r.api, source, func(pod *corev1.Pod) { giveToOwners(pod, ledger) }); err != nil {
			return err
		}
	}
	return r.dependents.ToSource(ctx, m)
}
