package agent

import (
	"context"
	"io"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/transfer"
)

// Limits bound what migrations take of a node. Zero means no limit.
type Limits struct {
	// MigrationLimits are published, for the controller to queue by.
	v1alpha1.MigrationLimits
}

// allowances are the limits that the agent enforces itself, over all its attempts.
type allowances struct {
	bandwidth *transfer.Bandwidth
	space     *budget.Budget
}

func newAllowances(config Config) allowances {
	return allowances{transfer.NewBandwidth(config.Limits.Bandwidth), budget.New(config.NodeName, config.Limits.StagingBytes)}
}

// reserveSpace runs on the attempt's own goroutine, before staging is opened.
func (t *target) reserveSpace(ctx context.Context, source v1alpha1.SourceReport) (err error) {
	t.share, err = t.space.Reserve(ctx, t.stagingDir(keyOf(t.attempt)), source.StagedBytes(), func() {
		cluster.Publish(ctx, t.attempt, v1alpha1.TargetReport{Attempt: t.attempt.Number, State: v1alpha1.TargetAwaitingSpace})
	})
	return err
}

// receiveWithinBudget is called with t.receiving held.
func (t *target) receiveWithinBudget(ctx context.Context, part checkpoint.Part, r io.Reader) error {
	if t.spool != nil {
		return budget.NameFullDisk(t.config.NodeName, t.spool.Receive(part, t.share.Staged(r)))
	}
	charged := t.share.Staged
	if part.Kind == checkpoint.PartFiles {
		charged = t.share.Placed
	}
	return budget.NameFullDisk(t.config.NodeName, t.staging.Receive(ctx, part, charged(r)))
}

// Undecided implements transfer.Receiver.
func (t *target) Undecided() context.Context { return t.undecided }
