package checkpoint

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// halt stops every thread of running containers so that no call fails for it, asks the processes what only
// they can tell, and has freeze take over before it lets go.
func (c *Capture) halt(ctx context.Context, containers []Container, freeze func() error) error {
	list := func() (all []int) {
		for _, container := range containers {
			pids, _ := container.Pids() // The freeze reports a container that has ended.
			all = append(all, pids...)
		}
		return all
	}
	return tracee.HaltAll(list, c.sleepers, func(halted tracee.Halted) error {
		if err := facade.AwaitServed(ctx, c.pod.Sandbox); err != nil {
			return err
		}
		for _, container := range containers {
			pids, err := container.Pids()
			if err == nil {
				err = c.carried[container.Name].Question(halted, pids)
			}
			if err != nil {
				return fmt.Errorf("container %s: %w", container.Name, err)
			}
		}
		return freeze()
	})
}

func (c *Capture) foreseeCarried() {
	for _, container := range c.pod.Containers {
		pids, _ := container.Pids()
		c.carried[container.Name].Foresee(pids)
	}
}

func (c *Capture) beginCarrying() error {
	for _, container := range c.pod.Containers {
		cgroup, err := container.Cgroup()
		if err == nil {
			err = c.carried[container.Name].Begin(cgroup)
		}
		if err != nil {
			return fmt.Errorf("container %s: %w", container.Name, err)
		}
	}
	return nil
}

func (c *Capture) finishCarrying() error {
	for name, source := range c.carried {
		if err := source.Finish(); err != nil {
			return fmt.Errorf("container %s: %w", name, err)
		}
	}
	return nil
}

// withCarried calls restore, and gives the frozen containers what CRIU has dropped.
func (s *Staging) withCarried(ctx context.Context, restore func() error) error {
	targets := map[Container]*carry.Target{}
	for c, dir := range s.folders {
		target, err := carry.Prepare(dir.Images())
		if err != nil {
			return fmt.Errorf("container %s: %w", c.Name, err)
		}
		targets[c] = target
	}
	if err := restore(); err != nil {
		return err
	}
	var group errgroup.Group
	for c, target := range targets {
		group.Go(func() error {
			cgroup, err := c.Cgroup()
			if err == nil {
				err = target.Complete(ctx, cgroup)
			}
			if err != nil {
				return fmt.Errorf("container %s: %w", c.Name, err)
			}
			return nil
		})
	}
	return group.Wait()
}
