package checkpoint

import (
	"context"
	"errors"
	"time"

	"drover.dev/drover/checkpoint/proc"
)

// vforkPatience is how long the children of vfork are given to exec.
const vforkPatience = time.Second

// InParentsMemory reports whether a process runs in its parent's memory, as after vfork.
func InParentsMemory(stat proc.Stat) bool {
	same, _ := proc.Share(stat.PID, stat.PPID, proc.Memory)
	return stat.VSize > 0 && same
}

// finishVforks lets a frozen container run until no process of it waits for such a child.
// CRIU would wait ten seconds for the parent to stop, and then give up.
func (c *Capture) finishVforks(ctx context.Context, container Container) error {
	for deadline := time.Now().Add(vforkPatience); time.Now().Before(deadline); {
		ran, err := c.runIf(ctx, container, func(pid int) bool {
			stat, err := proc.StatOf(pid)
			return err == nil && InParentsMemory(stat)
		})
		if !ran || err != nil {
			return err
		}
	}
	return errors.New("a process stays in vfork")
}
