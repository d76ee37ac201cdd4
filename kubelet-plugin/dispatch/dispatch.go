// Package dispatch starts the work that the journal and the PodMigrations ask of a node.
package dispatch

import (
	"context"
	"sync"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/source"
	"drover.dev/drover/kubelet-plugin/target"
)

// Dispatcher gives each attempt that concerns a node one goroutine.
type Dispatcher struct {
	Cluster attempt.Cluster
	Journal attempt.Journal
	Source  source.Source
	Target  *target.Target
	// Handoff calls a pod's hook.
	Handoff func(context.Context, attempt.Handle)

	// working holds the attempt.Handle of each that has its goroutine.
	working sync.Map
}

// Recover takes up the attempts in the journal. All else that an attempt leaves
// on a node is made after its record and removed before it.
func (d *Dispatcher) Recover(ctx context.Context, records []journal.Record) {
	for _, record := range records {
		role, takeUp := attempt.Source, d.Source.Recover
		if record.Target != "" {
			role, takeUp = attempt.Target, d.Target.Recover
		}
		handle := attempt.Handle{ID: attempt.IDIn(record), Role: role, Cluster: d.Cluster, Within: record.Attempt.Within}
		d.work(ctx, handle, func(ctx context.Context, h attempt.Handle) { takeUp(ctx, h, record) })
	}
}

// Observe starts work on an attempt that asks something of this node.
func (d *Dispatcher) Observe(ctx context.Context, role attempt.Role, m *v1alpha1.PodMigration) {
	handle := attempt.Handle{ID: attempt.IDOf(m), Role: role, Cluster: d.Cluster, Within: role == attempt.Source && m.Renames()}
	switch status := &m.Status; {
	case status.Phase.Final() || status.Phase == v1alpha1.PhasePending || status.Attempt == 0 || status.Delegates():
	case role == attempt.Source && status.Strategy == v1alpha1.StrategyLive && status.Checkpoint == nil:
		d.work(ctx, handle, d.Source.Serve)
	case role == attempt.Source && status.HandoffPeerIP != "":
		d.work(ctx, handle, d.Handoff)
	case role == attempt.Target && status.Strategy == v1alpha1.StrategyLive && status.TargetPodUID != "":
		d.work(ctx, handle, d.Target.Serve)
	}
}

// work runs serve once for an attempt, and forgets the attempt when it is over.
func (d *Dispatcher) work(ctx context.Context, handle attempt.Handle, serve func(context.Context, attempt.Handle)) {
	if _, started := d.working.LoadOrStore(handle, struct{}{}); started {
		return
	}
	ctx = log.IntoContext(ctx, log.FromContext(ctx).WithValues("migration", handle.Name.String(), "attempt", handle.Number, "role", handle.Role))
	go func() {
		serve(ctx, handle)
		if handle.AwaitOver(ctx) != nil {
			return
		}
		d.Target.Forget(handle.Key())
		_ = attempt.Retry(ctx, "forget the attempt", func() error { return d.Journal.Delete(handle.Key()) })
		d.working.Delete(handle)
	}()
}

// Idle reports whether every attempt has been forgotten.
func (d *Dispatcher) Idle() bool {
	for range d.working.Range {
		return false
	}
	return true
}
