package migration

import (
	"cmp"
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/queue"
)

// turns lets one migration at a time pass a gate of the queue.
type turns struct {
	clusterLimit int32
	passing      sync.Mutex
	// counting guards rates.
	counting sync.Mutex
	rates    rates
}

func needsTurn(m *v1alpha1.PodMigration) bool {
	return queue.AtGate(m) || m.Status.Ledger.QueuedSince != nil
}

func (t *turns) queue(world *observed.World, all []v1alpha1.PodMigration) queue.Queue {
	return queue.Queue{Now: world.Now, Cluster: world.Cluster, ClusterLimit: t.clusterLimit, All: all}
}

// wait returns what the world's migration has to wait for among all, or nil.
func (t *turns) wait(world *observed.World, all []v1alpha1.PodMigration) *v1alpha1.Problem {
	q, m := t.queue(world, all), world.Migration
	if problem := cmp.Or(q.BudgetWait(m, world.Budgets), q.DrainWait(m), q.Wait(m)); problem != nil || !queue.Beginning(m) {
		return problem
	}
	t.counting.Lock()
	defer t.counting.Unlock()
	return t.rates.wait(m.Status.SourceNode, world.Now)
}

// foresee sets world.Wait and world.StallsAt by the migrations in the cache.
func (t *turns) foresee(world *observed.World, cached []v1alpha1.PodMigration) {
	world.Wait = t.wait(world, cached)
	world.StallsAt = t.queue(world, cached).StallsAt(world.Migration, time.Duration(world.Migration.Spec.TimeoutSeconds)*time.Second)
}

var unfinished = client.MatchingFieldsSelector{Selector: fields.AndSelectors(
	fields.OneTermNotEqualSelector(v1alpha1.FieldPhase, string(v1alpha1.PhaseSucceeded)),
	fields.OneTermNotEqualSelector(v1alpha1.FieldPhase, string(v1alpha1.PhaseFailed)),
)}

// takeTurn sets world.Wait. The caller calls stored once it has stored its decision.
// The cache can only make a migration wait: a turn is confirmed by the API server.
func (r *Reconciler) takeTurn(ctx context.Context, world *observed.World) (stored func(), err error) {
	migration, beginning := world.Migration, queue.Beginning(world.Migration)
	if !needsTurn(migration) {
		return func() {}, nil
	}
	var cached, current v1alpha1.PodMigrationList
	if err := r.cache.List(ctx, &cached, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	if r.turns.foresee(world, cached.Items); world.Wait != nil || !queue.AtGate(migration) {
		return func() {}, nil
	}
	r.turns.passing.Lock()
	if err := r.api.List(ctx, &current, unfinished); err != nil {
		r.turns.passing.Unlock()
		return nil, err
	}
	world.Wait = r.turns.wait(world, current.Items)
	return func() {
		if beginning && migration.Status.TargetPod != "" {
			r.turns.counting.Lock()
			defer r.turns.counting.Unlock()
			r.turns.rates.count(migration.Status.SourceNode, world.Now)
		}
		r.turns.passing.Unlock()
	}, nil
}
