// Package target orders what a node does for a pod that comes to it live. It does no I/O of its own, so the
// simulation runs it as it is.
//
// A parking readies the replacement, an intake takes its state from the source or from disk and restores it, and a
// holder looks after the frozen copy. All of them feed one decision, and an ending reports that and cleans up.
package target

import (
	"context"
	"crypto/ed25519"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/commit"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
	"drover.dev/drover/kubelet-plugin/budget"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
)

// Target serves the attempts that bring pods to one node.
type Target struct {
	host    attempt.Host
	machine Machine

	// receivers holds the *receiver of each journal.Key.
	receivers sync.Map
}

// New returns one without attempts.
func New(host attempt.Host, machine Machine) *Target {
	return &Target{host: host, machine: machine}
}

// receiver is one attempt, as the source and the shim reach it.
type receiver struct {
	*decision
	*intake
	*holder
	*standby
	parking *parking
	ending  *ending
	// These are copies, so that a lookup never waits for a step.
	pod       types.UID
	sourceKey ed25519.PublicKey
}

func (r *receiver) SourceKey() ed25519.PublicKey { return r.sourceKey }

// newReceiver takes the agent's lifetime, since a step outlasts the call that caused it.
func (t *Target) newReceiver(lifetime context.Context, handle attempt.Handle, record journal.Record) *receiver {
	d := &decision{Handle: handle, Arriving: t.machine.Arrive(handle.ID), host: t.host, lifetime: lifetime, turn: attempt.NewLock(), record: record}
	d.undecided, d.decided = context.WithCancel(lifetime)
	s := &standby{decision: d}
	s.taking, s.stopTaking = context.WithCancel(d.undecided)
	s.preloading, s.stopPreloading = context.WithCancel(s.taking)
	h := &holder{decision: d, standby: s}
	s.intake = &intake{decision: d, holder: h, standby: s, receiving: attempt.NewLock()}
	return &receiver{decision: d, intake: s.intake, holder: h, standby: s, parking: newParking(d), ending: &ending{decision: d, intake: s.intake}}
}

// Serve takes a live attempt from the replacement's sandbox to its end.
func (t *Target) Serve(ctx context.Context, handle attempt.Handle) {
	m := handle.Await(ctx, func(*v1alpha1.PodMigration) bool { return true })
	// A report without a record means that the journal was lost. Saying "aborted"
	// now could be a lie, and start a second copy.
	if m == nil || m.Status.CurrentTarget().State != "" {
		return
	}
	record := handle.Record()
	record.Target, record.Pod.Name, record.Pod.UID = commit.TargetWaiting, m.Status.TargetPod, m.Status.TargetPodUID
	r := t.newReceiver(ctx, handle, record)
	d := r.decision
	r.periodic = m.Spec.Standby.Period() > 0 && m.Status.Checkpoint == nil
	defer t.host.Busy.Share()()
	go r.followOrders()
	// Once all state has arrived, the source's word is a moment away.
	defer context.AfterFunc(t.host.Stopping, func() { d.step(commit.CalledOff, t.host.Restarted()) })()
	serve := t.awaitSource
	if m.Status.Checkpoint != nil {
		serve = t.restoreStored
	}
	if err := serve(d.undecided, r, m); err != nil {
		d.step(commit.TargetGivesUp, v1alpha1.ProblemOf(budget.NameFullDisk(t.host.Node, err), v1alpha1.ReasonNodeError))
	}
	r.ending.finish(ctx)
	var dropping sync.WaitGroup
	defer dropping.Wait()
	if r.ending.spared {
		dropping.Go(func() { r.ending.dropSpare(ctx) })
	}
	// The old address forwards until the source has cleaned up.
	d.Network.Close(ctx, func() {
		if d.snapshot().Target == commit.TargetResumed {
			handle.Await(ctx, func(m *v1alpha1.PodMigration) bool { return m.Status.CurrentSource().CleanedUp })
		}
	})
}

// begin makes the attempt's first record, before all that a restart would have to clean up, and answers the shim.
func (t *Target) begin(ctx context.Context, r *receiver, first func(*journal.Record)) error {
	if err := r.update(first); err != nil {
		return err
	}
	t.add(r, r.snapshot())
	return r.parking.shield(ctx)
}

// awaitSource returns nil once the node can take the source's state, and has said so.
func (t *Target) awaitSource(ctx context.Context, r *receiver, m *v1alpha1.PodMigration) error {
	d := r.decision
	_, source, err := d.Node(ctx, m.Status.SourceNode)
	if err != nil {
		return err
	}
	if err := t.begin(ctx, r, func(record *journal.Record) { record.Peer = source }); err != nil {
		return err
	}
	if err := r.parking.park(ctx, m, m.Status.CurrentSource()); err != nil {
		return err
	}
	if err := d.Staging.Reserve(ctx, m, func() { d.report(ctx, v1alpha1.TargetAwaitingSpace) }); err != nil {
		return err
	}
	// The replacement in a sequential move's first attempt is a placeholder. It has the
	// images pulled and the room kept, and proves the network. Nothing is restored into it.
	purpose := forRestoring
	if m.Status.Sequential {
		purpose = forStoring
	}
	if err = r.open(ctx, purpose); err == nil && purpose == forRestoring && m.Spec.Standby != "" {
		go r.preload()
	}
	return err
}

// restoreStored does from this node's disk all that a source would ask for.
func (t *Target) restoreStored(ctx context.Context, r *receiver, m *v1alpha1.PodMigration) error {
	d := r.decision
	if err := t.begin(ctx, r, func(*journal.Record) {}); err != nil {
		return err
	}
	stored, err := d.openStored(ctx, &m.Status)
	if err != nil {
		return err
	}
	if m.Spec.FromSnapshot != "" {
		stored.WornAddresses = nil // Nothing has kept them since.
	}
	if err := r.parking.park(ctx, m, v1alpha1.SourceReport{Images: stored.Images, HookMounts: stored.HookMounts, SELinuxLabels: stored.SELinuxLabels}); err != nil {
		return err
	}
	if err := d.update(func(record *journal.Record) { record.FrozenAt = stored.FrozenAt }); err != nil {
		return err
	}
	if err := r.open(ctx, forRestoring); err != nil {
		return err
	}
	if _, err := r.Begin(ctx, stored.Introduction()); err != nil {
		return err
	}
	if err := d.Staging.Replay(ctx); err != nil {
		return v1alpha1.ProblemOf(err, v1alpha1.ReasonRestoreFailed)
	}

	// The controller now waits for this node's verdict, and has told the peers' nodes the new address.
	if d.Await(ctx, func(m *v1alpha1.PodMigration) bool { return m.Status.Phase == v1alpha1.PhaseRestoring }) == nil {
		return orders.GivenUp()
	}
	if err := d.Network.Inherit(ctx, stored.Connections); err != nil {
		return err
	}
	if err := r.Restore(ctx); err != nil {
		return err
	}
	_, err = r.Commit(ctx)
	return err
}

// openStored fetches a checkpoint that no node has.
func (d *decision) openStored(ctx context.Context, status *v1alpha1.PodMigrationStatus) (attempt.Summary, error) {
	if status.StoreAccess == nil {
		return d.Staging.OpenStored(status.Checkpoint.Attempt)
	}
	if err := d.Staging.Download(ctx, *status.StoreAccess, func() { d.report(ctx, v1alpha1.TargetAwaitingSpace) }); err != nil {
		return attempt.Summary{}, err
	}
	return d.Staging.OpenStored(d.Number)
}

// Recover takes an attempt from its record to its end.
func (t *Target) Recover(ctx context.Context, handle attempt.Handle, record journal.Record) {
	r := t.newReceiver(ctx, handle, record)
	d := r.decision
	d.host.Watchdog = nil
	if r.recovered, d.kept = true, record.Target == commit.TargetHeld; record.CleanedUp {
		d.decided()
	} else {
		d.step(commit.TargetRestarted, t.host.Restarted())
	}
	t.add(r, record)
	if _, decided := r.Ask(); !decided && record.Target == commit.TargetHeld {
		go r.followOrders()
		go r.keep()
	}
	r.ending.finish(ctx)
}

func (t *Target) add(r *receiver, record journal.Record) {
	r.pod, r.sourceKey = record.Pod.UID, record.Peer.Key
	t.receivers.Store(record.Attempt, r)
}

// Forget is for an attempt that is over.
func (t *Target) Forget(key journal.Key) { t.receivers.Delete(key) }

func (t *Target) find(matches func(*receiver) bool) (*receiver, bool) {
	for _, each := range t.receivers.Range {
		if r := each.(*receiver); matches(r) {
			return r, true
		}
	}
	return nil, false
}

// Expects implements transfer.Receivers.
func (t *Target) Expects(key ed25519.PublicKey) bool {
	_, found := t.find(func(r *receiver) bool { return r.sourceKey.Equal(key) })
	return found
}

// Find implements transfer.Receivers.
func (t *Target) Find(id *agentv1.Attempt) (transfer.Receiver, bool) {
	return t.find(func(r *receiver) bool { return string(r.UID) == id.GetMigrationUid() && r.Number == id.GetNumber() })
}
