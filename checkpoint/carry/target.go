package carry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/freezer"
	"drover.dev/drover/checkpoint/tracee"
)

// Target completes the restore of one container.
type Target struct {
	// notes is nil for a checkpoint that has none.
	notes       *notes
	idleFIFOs   []quietFIFO
	threadFiles []threadFile
	owners      []threadOwner
}

// Prepare adjusts the images of a container that is about to be restored.
func Prepare(images image.Dir) (*Target, error) {
	n, err := readNotes(notesFile(images))
	t := &Target{notes: n}
	if n == nil {
		return t, err
	}
	if err := errors.Join(keepSocketFiles(images, n.SocketFiles), readBacklogs(images, n.Listeners), fillGaps(images, n.GappedQueues)); err != nil {
		return nil, fmt.Errorf("prepare Unix sockets: %w", err)
	}
	if t.idleFIFOs, err = openWithoutWriter(images, n.Pipes.Quiet); err != nil {
		return nil, fmt.Errorf("prepare FIFOs: %w", err)
	}
	t.owners, err = postponeOwners(images)
	if err := errors.Join(err, takeLeasesOnce(images)); err != nil {
		return nil, fmt.Errorf("prepare the signals of files: %w", err)
	}
	if n.ProcFiles {
		if t.threadFiles, err = postponeThreadFiles(images); err != nil {
			return nil, fmt.Errorf("prepare the open files of threads: %w", err)
		}
	}
	return t, nil
}

// Complete sets the noted state on the restored container, which is frozen before and after. If it fails, the
// container must not run.
func (t *Target) Complete(ctx context.Context, cgroup freezer.Cgroup) error {
	if t.notes == nil {
		return nil
	}
	c, err := containerOf(cgroup)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.Go(func() error { return c.setLastPid(t.notes.LastPid) })
	err = t.setFromOutside(c)
	if err := errors.Join(err, group.Wait()); err != nil {
		return err
	}
	return t.setFromInside(ctx, cgroup, c)
}

func (t *Target) setFromOutside(c container) error {
	n := t.notes
	// Unix datagrams are read once more, and so are queued before the options that would shift that.
	return errors.Join(c.placeSocketFiles(n.SocketFiles), c.requeue(n.Queues), c.setSockets(n.Sockets), c.requeueUDP(n.UDPQueues),
		c.refillTerminals(n.Terminals), c.adjustFIFOs(t.idleFIFOs), c.refillFIFOs(n.Pipes.Unread), c.setThreads(n.CPUs, n.Threads))
}

// setFromInside has the processes make the calls that nobody can make for them. Most containers need none.
func (t *Target) setFromInside(ctx context.Context, cgroup freezer.Cgroup, c container) error {
	n := t.notes
	var replacements replacements
	defer replacements.close()
	if err := errors.Join(c.openThreadFiles(t.threadFiles, &replacements), c.endPipes(n.Pipes.Ended, &replacements)); err != nil {
		return err
	}
	if len(replacements)+len(t.owners)+len(n.Listeners)+len(n.Processes)+len(n.Stops) == 0 && !slices.ContainsFunc(n.Threads, threadState.hasPolicy) {
		return nil
	}
	return tracee.HoldCopy(ctx, cgroup, func(halted tracee.Halted) error {
		return errors.Join(c.replace(halted, replacements), c.setOwners(halted, t.owners), c.listenAgain(halted, n.Listeners), c.setPolicies(halted, n.Threads),
			c.setProcesses(halted, n.Processes), c.setStops(halted, n.Stops))
	})
}
