package checkpoint

import (
	"context"
	"errors"
	"io"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/logs"
	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/state"
)

// The methods here are for a standby, whose capture outlasts its dumps. They need a CRIUEngine.

// Rewind lets the pod run on after any part of a pause. The capture then goes on with Precopy, unless Deliver has failed.
func (c *Capture) Rewind(ctx context.Context) error {
	for name, cc := range c.containers {
		c.carried[name].Close()
		cc.(*criuCapture).rewind()
	}
	if err := Thaw(ctx, c.engine, c.pod, c.dir); err != nil {
		return err
	}
	c.turn = 0
	var errs []error
	for name := range c.containers {
		c.carried[name] = carry.NewSource(containerDir(c.dir, name), c.pod.KnownCPUs)
		errs = append(errs, RemoveWorkDir(string(containerDir(c.dir, name))))
	}
	return errors.Join(errs...)
}

// Restart has all but private memory sent whole again, to a spool that drops what it had of that.
func (c *Capture) Restart(ctx context.Context) error {
	for name, sender := range c.trees {
		c.trees[name] = sender.Anew()
	}
	for name, log := range c.logs {
		log.Close()
		c.logs[name] = &logs.Sender{Path: log.Path}
	}
	for _, cc := range c.containers {
		own, fresh := cc.(*criuCapture), segments.NewSender()
		own.segments.Close()
		fresh.Verify, own.segments = own.segments.Verify, fresh
	}
	return c.sink(ctx, state.Restart(), func(io.Writer) error { return nil })
}

// VerifyMemory turns memory.Options.Verify on.
func (c *Capture) VerifyMemory() {
	for _, cc := range c.containers {
		own := cc.(*criuCapture)
		own.memory.Verify()
		own.segments.Verify = true
	}
}
