package controller

import (
	"context"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
)

// standbyRetry is how long a standby that could not be had stays as a record. Its deletion lets its node ask again.
const standbyRetry = time.Minute

// expire has a finished PodMigration deleted once it has been kept that long, or never if keep is 0.
func expire(mgr manager.Manager, keep time.Duration) error {
	return builder.ControllerManagedBy(mgr).Named("expiry").For(&v1alpha1.PodMigration{}).
		Complete(reconcile.AsReconciler(mgr.GetClient(), expirer{mgr.GetClient(), keep}))
}

type expirer struct {
	api  client.Writer
	keep time.Duration
}

func (e expirer) Reconcile(ctx context.Context, m *v1alpha1.PodMigration) (reconcile.Result, error) {
	// Until its finalizer has gone, a migration may own a pod.
	if !m.Status.Phase.Final() || m.Status.CompletionTime == nil || m.DeletionTimestamp != nil || controllerutil.ContainsFinalizer(m, v1alpha1.Finalizer) {
		return reconcile.Result{}, nil
	}
	keep := e.keep
	switch lost := m.Spec.Standby != "" && m.Status.Phase == v1alpha1.PhaseFailed && !m.Status.Ledger.Standby.FailingOver; {
	case lost && (m.Replaceable() || !m.StandsBy()):
		keep = 0
	case lost:
		keep = standbyRetry
	case keep == 0:
		return reconcile.Result{}, nil
	}
	if left := time.Until(m.Status.CompletionTime.Add(keep)); left > 0 {
		return reconcile.Result{RequeueAfter: left}, nil
	}
	// The cache may be behind a new migration of the same name.
	return reconcile.Result{}, client.IgnoreNotFound(e.api.Delete(ctx, m, client.Preconditions{UID: &m.UID}))
}
