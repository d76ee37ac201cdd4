package checkpoint

import (
	"context"
	"errors"
	"time"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/facade"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// halt stops every thread of running containers so that no call fails for it, asks the processes what only
// they can tell, and has freeze take over before it lets go.
func (c *Capture) halt(ctx context.Context, containers []Container, freeze func() error) error {
	const tries, interval = 50, 2 * time.Millisecond
	for try := 1; ; try++ {
		if err := c.haltOnce(ctx, containers, freeze, try == tries); !errors.Is(err, errStranded) {
			return err
		}
		time.Sleep(interval)
	}
}

var errStranded = errors.New("a thread has yet to wait again since it was continued")

func (c *Capture) haltOnce(ctx context.Context, containers []Container, freeze func() error, last bool) error {
	return tracee.HaltAll(func() []int { return pidsOf(containers) }, c.sleepers, func(halted tracee.Halted) error {
		if err := facade.AwaitServed(ctx, c.pod.Sandbox); err != nil {
			return err
		}
		// The facade has continued those that it had stopped.
		if err := halted.Refresh(); err != nil {
			return err
		} else if halted.HasStranded() && !last {
			return errStranded
		}
		err := each(containers, func(container Container) error {
			pids, err := container.Pids()
			if err != nil {
				return err
			}
			return c.carried[container.Name].Question(halted, pids)
		})
		if err != nil {
			return err
		}
		return freeze()
	})
}

func (c *Capture) beginCarrying(container Container, tables proc.Tables) error {
	cgroup, err := container.Cgroup()
	if err != nil {
		return err
	}
	carried := c.carried[container.Name]
	if err := carried.Begin(cgroup, tables); err != nil {
		return err
	}
	// The kubelet's CRIU would not join them.
	if _, ownCRIU := c.containers[container.Name].(*criuCapture); ownCRIU {
		return carried.Gather()
	}
	return nil
}

// withCarried calls restore, and gives the frozen containers what CRIU has dropped.
func (s *Staging) withCarried(ctx context.Context, restore func() error) error {
	targets := map[Container]*carry.Target{}
	err := each(s.containers, func(c Container) (err error) {
		targets[c], err = carry.Prepare(containerDir(s.dir, c.Name).Images())
		return err
	})
	if err != nil {
		return err
	}
	if err := s.sparePids(); err != nil {
		return err
	}
	if err := restore(); err != nil {
		return err
	}
	return together(s.containers, func(c Container) error {
		cgroup, err := c.Cgroup()
		if err != nil {
			return err
		}
		return targets[c].Complete(ctx, cgroup)
	})
}

func (s *Staging) sparePids() error {
	if s.sharedPids == "" {
		return nil
	}
	var all []image.Dir
	for _, c := range s.containers {
		all = append(all, containerDir(s.dir, c.Name).Images())
	}
	return carry.SparePids(s.sharedPids, all)
}
