package migration

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// shelter is for a pod that may go at any moment, with its node or for a commit on the stock runtime. That must neither take along what it
// owns, nor count as its Job's failure. A node that is merely in doubt keeps it.
func (r *Reconciler) shelter(ctx context.Context, world observed.World) error {
	m, source := world.Migration, world.Source
	if err := r.dependents.ToMigration(ctx, m); err != nil {
		return err
	} else if _, kind := preflight.Controller(m.Status.Ledger.Owners); kind == preflight.KindJob && source.DeletionTimestamp == nil {
		if err := release(ctx, r.api, m, source); err != nil {
			return err
		}
	}
	_, err := tolerate(ctx, r.api, world, v1alpha1.DoubtTaints...)
	return err
}

func loosen(ctx context.Context, api client.Client, world observed.World) (admitted bool, err error) {
	if admitted, err := tolerate(ctx, api, world, v1alpha1.LossTaints...); !admitted {
		return false, err
	}
	return true, giveBack(ctx, api, world)
}

func (r *Reconciler) unshelter(ctx context.Context, world observed.World) error {
	_, err := tolerate(ctx, r.api, world)
	if err := errors.Join(err, giveBack(ctx, r.api, world)); err != nil {
		return err
	}
	return r.dependents.ToSource(ctx, world.Migration)
}

// giveBack returns a pod that was in doubt to its Job.
func giveBack(ctx context.Context, api client.Client, world observed.World) error {
	source, ledger := world.Source, &world.Migration.Status.Ledger
	if ledger.Standby.InDoubtSince == nil || observed.Deleted(source) || !metav1.IsControlledBy(source, world.Migration) {
		return nil
	}
	// The reservation lapses if the controller is away for long.
	if err := discardRunningSpare(ctx, api, ledger, source, metav1.NewTime(ledger.Standby.InDoubtSince.Time)); err != nil {
		return err
	}
	return patchPod(ctx, api, source, func(pod *corev1.Pod) { giveToOwners(pod, ledger) })
}

// tolerate takes a refusal by admission for no error: the pod then stays only as long as it said.
func tolerate(ctx context.Context, api client.Client, world observed.World, forEver ...string) (admitted bool, err error) {
	limits := world.Migration.Status.Ledger.Standby.Tolerated
	if observed.Deleted(world.Source) || len(limits) == 0 {
		return true, nil
	}
	err = patchPod(ctx, api, world.Source, func(pod *corev1.Pod) { replacement.Tolerate(pod, limits, forEver...) })
	if replacement.Rejection(err) != nil {
		log.FromContext(ctx).Error(err, "Cannot change how long the pod tolerates a lost node")
		return false, nil
	}
	return err == nil, client.IgnoreNotFound(err)
}
