package migration

import (
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
)

// lobby holds what each waiting migration last observed, so that it asks the API server nothing while it waits.
// Watches tell of a change to it or its pods. All else that it waits for is in the cache, or is the time.
type lobby struct {
	mutex sync.Mutex
	// Both are nil, and nobody can enter, until there is an usher.
	worlds  map[reconcile.Request]observed.World
	stirred chan struct{}
}

// waitsInLine leaves out the waits for a leader group, which is read from the API server.
func waitsInLine(m *v1alpha1.PodMigration) bool {
	status := &m.Status
	queued := status.Phase == v1alpha1.PhaseQueued || status.Ledger.QueuedSince != nil || status.Phase == v1alpha1.PhasePreflight && status.CurrentSource().Queued
	return queued && status.Reason != v1alpha1.ReasonFollowersFirst && status.Reason != v1alpha1.ReasonSteppingDown
}

func changesNothing(world observed.World, decision plan.Decision) bool {
	return decision.Action == action.None && equality.Semantic.DeepEqual(decision.Status, world.Migration.Status)
}

func (l *lobby) enter(world observed.World) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.worlds != nil {
		world.Migration, world.Cluster = world.Migration.DeepCopy(), preflight.Cluster{}
		l.worlds[reconcile.Request{NamespacedName: client.ObjectKeyFromObject(world.Migration)}] = world
	}
}

func (l *lobby) leave(request reconcile.Request) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	delete(l.worlds, request)
}

func (l *lobby) has(request reconcile.Request) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	_, waits := l.worlds[request]
	return waits
}

// stirUnlessIn tells the usher that a migration may have given up a place.
func (l *lobby) stirUnlessIn(request reconcile.Request) {
	if !l.has(request) {
		select {
		case l.stirred <- struct{}{}:
		default:
		}
	}
}

// Usher returns the source that wakes waiting migrations. Without it each looks for itself at every tick.
// Call it once, before the first Reconcile.
func (r *Reconciler) Usher() source.Source {
	r.lobby.worlds, r.lobby.stirred = map[reconcile.Request]observed.World{}, make(chan struct{}, 1)
	return source.Func(func(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
		go func() {
			for ctx.Err() == nil {
				began := time.Now()
				if err := r.usher(ctx, queue.Add); err != nil {
					log.FromContext(ctx).Error(err, "Cannot tell whose turn it is")
				}
				// A long queue gets half of one core at most.
				time.Sleep(max(tick/4, time.Since(began)))
				select {
				case <-r.lobby.stirred:
				case <-time.After(time.Until(began.Add(tick))):
				}
			}
		}()
		return nil
	})
}

// usher wakes those in the lobby that would now decide otherwise.
func (r *Reconciler) usher(ctx context.Context, wake func(reconcile.Request)) error {
	r.lobby.mutex.Lock()
	worlds := maps.Clone(r.lobby.worlds)
	r.lobby.mutex.Unlock()
	if len(worlds) == 0 {
		return nil
	}
	var all v1alpha1.PodMigrationList
	cluster, err := r.Cluster(ctx)
	if err := errors.Join(err, r.cache.List(ctx, &all, client.UnsafeDisableDeepCopy)); err != nil {
		return err
	}
	// A rate lets one pass, but until that one has it seems to let all.
	woken := sets.New[string]()
	for request, world := range worlds {
		status := &world.Migration.Status
		limited := status.Reason == v1alpha1.ReasonRateLimited
		if limited && woken.Has(status.SourceNode) {
			continue
		}
		if world.Now, world.Cluster = time.Now(), cluster; world.Source != nil {
			if world.Budgets, err = budgetsOf(ctx, r.cache, world.Source); err != nil {
				return err
			}
		}
		if needsTurn(world.Migration) {
			r.turns.foresee(&world, all.Items)
		}
		if !changesNothing(world, plan.Decide(world)) {
			if wake(request); limited {
				woken.Insert(status.SourceNode)
			}
		}
	}
	return nil
}
