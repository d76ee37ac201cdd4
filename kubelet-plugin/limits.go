package agent

import (
	"context"
	"io"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/budget"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/inspections"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/transfer"
)

// Limits bound what migrations take of a node. Zero means no limit.
type Limits struct {
	// MigrationLimits are published, for the controller to queue by.
	v1alpha1.MigrationLimits
}

// allowances are the limits that the agent enforces itself, over all its attempts.
type allowances struct {
	bandwidth   *transfer.Bandwidth
	gauge       *node.Gauge
	space       *budget.Budget
	inspections *inspections.Queue
}

func newAllowances(config Config, gauge *node.Gauge) allowances {
	return allowances{transfer.NewBandwidth(config.Limits.Bandwidth), gauge, budget.New(config.NodeName, config.Limits.StagingBytes, gauge), inspections.NewQueue()}
}

func (a allowances) refreshGauge(ctx context.Context) {
	if err := a.gauge.Refresh(ctx); err != nil && ctx.Err() == nil {
		log.FromContext(ctx).Error(err, "Going by the eviction thresholds that were last known")
	}
}

// reserveSpace runs on the attempt's own goroutine, before staging is opened.
func (t *target) reserveSpace(ctx context.Context, m *v1alpha1.PodMigration) (err error) {
	source := m.Status.CurrentSource()
	need := budget.Need{Staged: source.MemoryBytes, Placed: source.FileBytes, Memory: source.MemoryBytes}
	if m.Status.Sequential {
		// The files are stored, and later put in their places.
		need.Staged += source.FileBytes
	}
	t.refreshGauge(ctx)
	t.share, err = t.space.Reserve(ctx, t.stagingDir(keyOf(t.attempt)), source.StagedBytes(), need, func() {
		cluster.Publish(ctx, t.attempt, v1alpha1.TargetReport{Attempt: t.attempt.Number, State: v1alpha1.TargetAwaitingSpace})
	})
	return err
}

// claimSpace sets aside what a capture writes on its own node.
func (s *source) claimSpace(ctx context.Context, m *v1alpha1.PodMigration) (*budget.Share, error) {
	var need budget.Need
	if m.Status.Sequential {
		need.Staged = s.report.StagedBytes()
	}
	if s.record.Engine == v1alpha1.EngineKubelet {
		// containerd writes the checkpoint, and then an archive of it.
		need.Placed = 2 * s.report.MemoryBytes
	}
	if need == (budget.Need{}) {
		return nil, nil
	}
	s.refreshGauge(ctx)
	return s.space.Reserve(ctx, s.stagingDir(s.record.Attempt), 0, need, func() { log.FromContext(ctx).Info("Waiting for room for the checkpoint") })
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
