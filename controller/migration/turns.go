package migration

import (
	"cmp"
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/queue"
)

// turns lets one migration at a time pass a gate of the queue.
type turns struct {
	clusterLimit int32
	passing      sync.Mutex
	// rates is guarded by passing.
	rates rates
}

var unfinished = client.MatchingFieldsSelector{Selector: fields.AndSelectors(
	fields.OneTermNotEqualSelector(v1alpha1.FieldPhase, string(v1alpha1.PhaseSucceeded)),
	fields.OneTermNotEqualSelector(v1alpha1.FieldPhase, string(v1alpha1.PhaseFailed)),
)}

// takeTurn sets world.Wait. The caller calls stored once it has stored its decision.
// The cache can only make a migration wait: a turn is confirmed by the API server.
func (r *Reconciler) takeTurn(ctx context.Context, world *plan.World) (stored func(), err error) {
	migration, beginning := world.Migration, queue.Beginning(world.Migration)
	if !queue.AtGate(migration) && migration.Status.Ledger.QueuedSince == nil {
		return func() {}, nil
	}
	q := queue.Queue{Now: world.Now, Cluster: world.Cluster, ClusterLimit: r.turns.clusterLimit}
	wait := func(all []v1alpha1.PodMigration) *v1alpha1.Problem {
		q.All = all
		return cmp.Or(q.BudgetWait(migration, world.Budgets), q.DrainWait(migration), q.Wait(migration))
	}
	var cached, current v1alpha1.PodMigrationList
	if err := r.cache.List(ctx, &cached, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	world.Wait = wait(cached.Items)
	world.StallsAt = q.StallsAt(migration, time.Duration(migration.Spec.TimeoutSeconds)*time.Second)
	if world.Wait != nil || !queue.AtGate(migration) {
		return func() {}, nil
	}
	r.turns.passing.Lock()
	if err := r.api.List(ctx, &current, unfinished); err != nil {
		r.turns.passing.Unlock()
		return nil, err
	}
	if world.Wait = wait(current.Items); world.Wait == nil && beginning {
		world.Wait = r.turns.rates.wait(migration.Status.SourceNode, world.Now)
	}
	return func() {
		if beginning && migration.Status.TargetPod != "" {
			r.turns.rates.count(migration.Status.SourceNode, world.Now)
		}
		r.turns.passing.Unlock()
	}, nil
}
