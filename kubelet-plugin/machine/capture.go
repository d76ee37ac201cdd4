package machine

import (
	"context"
	"time"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/preflight"
	"drover.dev/drover/kubelet-plugin/budget"
)

// capture implements source.Capture.
type capture struct {
	*checkpoint.Capture
	pod checkpoint.Pod
	// shared holds where each container mounts the volumes that the target will mount too.
	shared map[string][]string
	prover *Prover
	// hasten and relax begin and end the priority of the pause.
	hasten, relax func()
	// Both may be nil.
	share   *budget.Share
	flusher *checkpoint.Flusher
}

func (c *capture) Pace(ctx context.Context, anew bool) (memory.Tracking, time.Duration) {
	return c.prover.proven().Tracking, c.prover.pause(ctx, anew)
}

func (c *capture) Census() checkpoint.Census { return c.pod.Census() }

func (c *capture) Flush(ctx context.Context) (err error) {
	if c.flusher == nil {
		if c.flusher, err = c.pod.NewFlusher(c.shared); err != nil {
			return err
		}
	}
	return c.flusher.Flush(ctx)
}

func (c *capture) Freeze(ctx context.Context) error {
	if err := c.LiftSlowdown(); err != nil {
		return err
	}
	c.hasten()
	return c.Capture.Freeze(ctx)
}

func (c *capture) Dump(ctx context.Context) error {
	if err := preflight.CheckVectors(c.pod); err != nil {
		return err
	}
	return c.Capture.Dump(ctx)
}

func (c *capture) InspectFrozen() (findings preflight.Findings, err error) {
	err = findings.InspectFrozen(c.pod)
	return findings, err
}

func (c *capture) Rewind(ctx context.Context) error {
	c.relax()
	return c.Capture.Rewind(ctx)
}

func (c *capture) Close() {
	c.share.Release()
	c.flusher.Close()
	c.Capture.Close()
	c.relax()
}
