package checkpoint

import (
	"context"
	"errors"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/proc/throttle"
)

// Tally adds up the latest pass over each container's memory. It is empty for an engine that makes none.
func (c *Capture) Tally() (sum memory.Tally) {
	for _, cc := range c.containers {
		if own, ok := cc.(*criuCapture); ok {
			tally := own.memory.Tally()
			sum.Resident, sum.Unwritten = sum.Resident+tally.Resident+own.segments.Resident(), sum.Unwritten+tally.Unwritten
			sum.Inherited, sum.Reused = sum.Inherited+tally.Inherited, sum.Reused+tally.Reused
		}
	}
	return sum
}

// Reuse is memory.Sender.Reuse, for a Staging on this machine that has the folder dir.
func (c *Capture) Reuse(ctx context.Context, dir string) error {
	return each(c.pod.Containers, func(container Container) error {
		if own, ok := c.containers[container.Name].(*criuCapture); ok {
			return own.memory.Reuse(ctx, string(containerDir(dir, container.Name)))
		}
		return nil
	})
}

// SlowDown holds each container to millicores until LiftSlowdown, or Thaw.
func (c *Capture) SlowDown(millicores int64) error {
	return each(c.pod.Containers, func(container Container) error {
		dir := containerDir(c.dir, container.Name)
		pid, err := container.Bundle.Pid()
		if err := errors.Join(err, dir.Create()); err != nil {
			return err
		}
		return throttle.Limit(pid, container.Bundle.ID(), millicores, string(dir))
	})
}

// LiftSlowdown comes before Freeze: a task must run to be frozen, and CRIU's code runs in the container.
func (c *Capture) LiftSlowdown() error { return liftSlowdown(c.pod, c.dir) }

func liftSlowdown(pod Pod, dir string) error {
	var errs []error
	for _, c := range pod.Containers {
		errs = append(errs, throttle.Lift(string(containerDir(dir, c.Name))))
	}
	return errors.Join(errs...)
}
