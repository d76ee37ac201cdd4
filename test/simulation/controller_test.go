package simulation

import (
	"cmp"
	"time"

	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/controller/migration"
	snapshots "drover.dev/drover/controller/snapshot"
)

func (w *world) startController() {
	p := w.newProgram("the controller", nil)
	w.controller = p
	reconciler := migration.NewReconciler(apiClient{program: p}, cache{w}, &events.FakeRecorder{}, func(reconcile.Request, ...string) {}, dependents{p},
		keeper{&snapshots.Keeper{API: apiClient{program: p}}, p}, migration.Limits{})
	p.start(func() {
		// It looks at the clock ever less often, to keep schedules short.
		for doublings := 0; p.lifetime.Err() == nil; {
			changed := w.api.changed
			result, err := reconciler.Reconcile(p.lifetime, reconcile.Request{NamespacedName: migrationName})
			if err == nil && result.IsZero() {
				return
			}
			select {
			case <-changed:
				doublings = 0
			case <-time.After(cmp.Or(result.RequeueAfter, time.Second) << doublings):
				doublings = min(doublings+1, 5)
			case <-p.lifetime.Done():
			}
		}
	})
}
