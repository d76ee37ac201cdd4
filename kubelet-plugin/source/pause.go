package source

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/node"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// flushPatience is for what the pod wrote to its volumes during the last rounds.
const flushPatience = 30 * time.Second

// pauseStep is something that the frozen pod waits for.
type pauseStep struct {
	name    string
	failure v1alpha1.Reason
	// limit counts from the last byte that was sent.
	limit time.Duration
	run   func(context.Context) error
}

// pauseWork is what a move does with the frozen pod, and a standby's checkpoint does otherwise.
type pauseWork struct {
	deliver, store func(context.Context) error
	// restore is nil for a checkpoint.
	restore func(context.Context) error
}

// pause is the part of the move in which the program runs nowhere, but for the commit.
func (c *copier) pause(ctx context.Context, capture Capture, lastRound time.Duration, work pauseWork) error {
	c.record.FrozenAt = time.Now()
	c.peer.BeginPause()
	defer func(before int64) { c.report.FrozenSentBytes = c.peer.SentBytes() - before }(c.peer.SentBytes())
	// Some steps leave work behind for a later one, so all have the same context.
	ctx, giveUp := context.WithCancelCause(ctx)
	var inspection errgroup.Group
	defer func() {
		giveUp(nil)
		defer c.watch("inspect")()
		_ = inspection.Wait()
	}()
	deliver, restore := work.deliver, func(context.Context) error { return nil }
	whileInspecting := func(step func(context.Context) error) func(context.Context) error {
		return func(ctx context.Context) error {
			inspection.Go(func() error {
				err := inspectFrozen(capture, c.target)
				if err != nil && work.restore != nil {
					giveUp(v1alpha1.ProblemOf(err, v1alpha1.ReasonDumpFailed)) // The restore may be waiting for a lock that the pod holds.
				}
				return err
			})
			return step(ctx)
		}
	}
	if work.restore != nil {
		restore = whileInspecting(work.restore) // This node has nothing else to do meanwhile.
	} else {
		deliver = whileInspecting(deliver)
	}
	fixed, sized := attempt.StepPatience, attempt.CRIUPatience(c.report)
	dumpPatience := sized
	if c.record.Engine == v1alpha1.EngineKubelet {
		dumpPatience = node.CheckpointTimeout
	}
	progress := func() int64 { return c.peer.SentBytes() + c.storing.readBytes() }
	for _, step := range []pauseStep{
		// A program that still ran would see the lock refuse its datagrams.
		{"freeze", v1alpha1.ReasonDumpFailed, fixed, capture.Freeze},
		{"lock", v1alpha1.ReasonNodeError, fixed, c.Network.Lock},
		{"dump", v1alpha1.ReasonDumpFailed, dumpPatience, capture.Dump},
		// A pass that finds no change sends nothing.
		{"deliver", v1alpha1.ReasonTransferFailed, sized + 2*lastRound.Truncate(time.Second), deliver},
		{"connections", v1alpha1.ReasonNodeError, fixed, c.awaitConnections},
		{"volumes", v1alpha1.ReasonNodeError, flushPatience, capture.Flush},
		{"store", v1alpha1.ReasonTransferFailed, sized, work.store},
		{"restore", v1alpha1.ReasonRestoreFailed, sized, restore},
		{"settle", v1alpha1.ReasonDumpFailed, sized, func(context.Context) error { return cmp.Or(capture.Settle(), inspection.Wait()) }},
	} {
		began := time.Now()
		done := c.host.Watchdog.Watch(guard.Step{Name: step.name, Limit: step.limit, Progress: progress, GiveUp: func() {
			log.FromContext(ctx).Info("Gave up a step of the pause", "step", step.name)
			giveUp(v1alpha1.Problemf(step.failure, "the step %q of the pause made no progress for %s", step.name, step.limit))
		}})
		err := step.run(ctx)
		done()
		if err := cmp.Or(context.Cause(ctx), err); err != nil {
			return v1alpha1.ProblemOf(err, step.failure)
		}
		c.noteStep(step.name, time.Since(began))
	}
	return nil
}

func inspectFrozen(capture Capture, target *v1alpha1.MigrationNode) error {
	findings, err := capture.InspectFrozen()
	if err != nil {
		return err
	}
	if findings.MayPass {
		// The next attempt's preflight refuses it if it lasts.
		return v1alpha1.Problemf(v1alpha1.ReasonDumpFailed, "as the pod was frozen, %s", findings.Problems[0].Message)
	}
	return objectionTo(findings, target)
}

func (c *copier) awaitConnections(ctx context.Context) (err error) {
	if c.record.Connections, err = c.Network.AwaitOffer(); err != nil {
		return err
	}
	if outdated, err := c.Network.Outdated(c.object, c.introduction); !outdated || err != nil {
		return err
	}
	return c.introduce(ctx)
}

// store completes a sequential move's checkpoint, and seals this node's copy.
func (c *copier) store(ctx context.Context) error {
	if c.spool == nil {
		return nil
	}
	if err := c.sendSummary(ctx); err != nil {
		return err
	}
	if err := c.spool.Seal(); err != nil {
		return err
	}
	return c.storing.inPause(ctx)
}

func (c *copier) sendSummary(ctx context.Context) error {
	flows, err := c.Network.Offered()
	if err != nil {
		return err
	}
	return c.summary(c.report.Images, c.introduction, flows).Send(ctx, c.sink())
}

func (b *books) summary(images map[string]string, introduction *agentv1.BeginRequest, flows attempt.Connections) attempt.Summary {
	return attempt.Summary{
		Images: images, BoundAddresses: introduction.GetBoundAddresses(), WornAddresses: introduction.GetWornAddresses(),
		NetworkSetup: introduction.GetNetworkSetup(), Connections: flows, FrozenAt: b.record.FrozenAt,
		HookMounts: b.report.HookMounts, SELinuxLabels: b.report.SELinuxLabels,
	}
}
