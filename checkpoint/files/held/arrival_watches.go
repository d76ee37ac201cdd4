package held

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// flagWatches gives IN_EXCL_UNLINK back.
func (c *arriving) flagWatches() error {
	if len(c.notes.LinkedOnly) == 0 {
		return nil
	}
	pids, err := c.bundle.PidsByInnerPid()
	if err != nil {
		return err
	}
	for _, w := range c.notes.LinkedOnly {
		root, err := os.OpenFile(fmt.Sprintf("/proc/%d/root", pids[w.Instance.Pid]), unix.O_PATH, 0)
		if err != nil {
			return err
		}
		watched, err := unix.Openat2(int(root.Fd()), c.watched[w.ID], &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
		if _ = root.Close(); err == nil {
			err = reach.Container(pids).Borrow(w.Instance, func(own int) error { return queue(own).flag(w.Number, watched, unix.IN_EXCL_UNLINK) })
			_ = unix.Close(watched)
		}
		if err != nil {
			return fmt.Errorf("the watch of %q: %w", c.watched[w.ID], err)
		}
	}
	return nil
}

// resetQueues drops the events that the move itself caused, and marks the queues
// that have lost the program's own.
func (c *arriving) resetQueues() error {
	if !c.hasQueues {
		return nil
	}
	pids, err := c.bundle.PidsByInnerPid()
	if err != nil {
		return err
	}
	if err := eachQueue(pids, func(_ proc.Descriptor, q queue) error { return q.discard(0) }); err != nil || len(c.notes.Unread) == 0 {
		return err
	}
	return eachQueue(pids, func(d proc.Descriptor, q queue) error {
		// Descriptors can share a queue.
		if length, err := q.length(); err != nil || length > 0 || !slices.Contains(c.notes.Unread, d) {
			return err
		}
		return q.overflow(string(c.dir))
	})
}

func (c *arriving) announceDifferences() error {
	var errs []error
	for _, w := range c.notes.Watches {
		m := c.layout.at(w.Path)
		if m.origin != fromVolume && m.origin != fromSandbox {
			continue
		}
		if here := counterpart(m, w.Path); digest(m, here) != w.Digest {
			errs = append(errs, announce(m, here))
		}
	}
	return errors.Join(errs...)
}
