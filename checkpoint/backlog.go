package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/unixdiag"
)

const (
	// BacklogPatience is how long a server is given to accept its waiting clients.
	BacklogPatience = time.Second
	// A container that must run on is thawed for ever longer turns. A short wait starts again with each, and
	// would never end in turns that are shorter.
	firstTurn, longestTurn = time.Millisecond, 64 * time.Millisecond
)

// UnixSockets lists the Unix sockets of a running pod.
func (p Pod) UnixSockets() (unixdiag.Sockets, error) {
	pid, err := p.Containers[0].Bundle.Pid()
	if err != nil {
		return nil, err
	}
	return unixdiag.Of(pid)
}

// clearBacklogs lets the servers of a frozen pod run until they have accepted the
// Unix connections that CRIU could not dump. Clients in other containers stay frozen.
func (c *Capture) clearBacklogs(ctx context.Context) error {
	for deadline := time.Now().Add(BacklogPatience); ; {
		sockets, err := c.pod.UnixSockets()
		if err != nil {
			return err
		}
		listeners := sockets.Backlogged()
		if len(listeners) == 0 {
			return nil
		} else if time.Now().After(deadline) {
			return errors.New("a Unix socket's listener does not accept its waiting clients")
		}
		for _, container := range c.pod.Containers {
			if _, err := c.runIf(ctx, container, func(pid int) bool { return holdsSocket(pid, listeners) }); err != nil {
				return fmt.Errorf("container %s: %w", container.Name, err)
			}
		}
	}
}

// runIf thaws a frozen container for a moment, if one of its processes meets the condition.
func (c *Capture) runIf(ctx context.Context, container Container, condition func(pid int) bool) (ran bool, err error) {
	cgroup, err := container.Cgroup()
	if err != nil {
		return false, err
	}
	pids, err := cgroup.Pids()
	if err != nil || !slices.ContainsFunc(pids, condition) {
		return false, err
	}
	if err := cgroup.Thaw(); err != nil {
		return false, err
	}
	c.turn = min(max(2*c.turn, firstTurn), longestTurn)
	time.Sleep(c.turn)
	return true, c.halt(ctx, []Container{container}, func() error { return cgroup.Freeze(ctx) })
}

func holdsSocket(pid int, inodes []uint32) bool {
	for _, name := range proc.Descriptors(pid) {
		if slices.Contains(inodes, proc.SocketOf(name)) {
			return true
		}
	}
	return false
}
