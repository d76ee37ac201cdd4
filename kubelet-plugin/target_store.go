package agent

import (
	"context"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/journal"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// The replacement in a sequential move's first attempt is a placeholder. It has the
// images pulled and the room kept, and proves the network. Nothing is restored into it.

func (t *target) openSpool() (err error) {
	t.receiving.Lock()
	defer t.receiving.Unlock()
	t.spool, err = checkpoint.NewSpool(t.spoolDir(keyOf(t.attempt)))
	return err
}

// seal is called with t.receiving held.
func (t *target) seal() error {
	if _, err := readSummary(t.spool); err != nil {
		return err
	}
	if err := t.spool.Seal(); err != nil {
		return err
	}
	t.step(commit.Sealed, nil)
	if problem := t.snapshot().Problem; problem != nil {
		return problem
	}
	return nil
}

// restoreStored does from this node's disk all that a source would ask for.
func (t *target) restoreStored(ctx context.Context, m *v1alpha1.PodMigration) error {
	spool, err := checkpoint.OpenSpool(t.spoolDir(journal.Attempt{Migration: m.UID, Number: m.Status.Checkpoint.Attempt}))
	if err != nil {
		return err
	}
	stored, err := readSummary(spool)
	if err != nil {
		return err
	}
	if err := t.update(func(record *journal.Record) { record.FrozenAt = stored.FrozenAt }); err != nil {
		return err
	}
	t.targets.add(t, t.snapshot())
	if err := t.park(ctx, m, stored.Images); err != nil {
		return err
	}
	if err := t.openStaging(); err != nil {
		return err
	}
	t.reportParked(ctx)
	if _, err := t.Begin(ctx, &agentv1.BeginRequest{BoundAddresses: stored.BoundAddresses, NetworkSetup: stored.NetworkSetup}); err != nil {
		return err
	}
	if err := spool.Replay(ctx, t.staging, t.stagingDir(keyOf(t.attempt)), summaryPart); err != nil {
		return v1alpha1.ProblemOf(err, v1alpha1.ReasonRestoreFailed)
	}

	// The controller now waits for this node's verdict, and has told the peers' nodes the new address.
	if t.attempt.Await(ctx, func(m *v1alpha1.PodMigration) bool { return m.Status.Phase == v1alpha1.PhaseRestoring }) == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonCancelled, "the controller gave the attempt up")
	}
	if err := t.arrival.Inherit(ctx, stored.Connections); err != nil {
		return err
	}
	if err := t.Restore(ctx); err != nil {
		return err
	}
	_, err = t.Commit(ctx)
	return err
}
