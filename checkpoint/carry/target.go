package carry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// Target completes the restore of one container.
type Target struct {
	// notes is nil for a checkpoint that has none.
	notes       *notes
	idleFIFOs   []quietFIFO
	threadFiles []fixups.ThreadFile
	owners      []fixups.ThreadOwner
}

// Prepare adjusts the images of a container that is about to be restored.
func Prepare(images image.Dir) (*Target, error) {
	n, err := format.Load(notesFile(images))
	t := &Target{notes: n}
	if n == nil {
		return t, err
	}
	if err := n.Sockets.Prepare(images); err != nil {
		return nil, fmt.Errorf("prepare Unix sockets: %w", err)
	}
	if t.idleFIFOs, err = prepareFIFOs(images, n.Pipes.Quiet); err != nil {
		return nil, fmt.Errorf("prepare FIFOs: %w", err)
	}
	t.owners, err = fixups.PostponeOwners(images)
	if err := errors.Join(err, fixups.TakeLeasesOnce(images)); err != nil {
		return nil, fmt.Errorf("prepare the signals of files: %w", err)
	}
	if n.ProcFiles {
		if t.threadFiles, err = fixups.PostponeThreadFiles(images); err != nil {
			return nil, fmt.Errorf("prepare the open files of threads: %w", err)
		}
	}
	return t, nil
}

// Complete sets the noted state on the restored container, which is frozen before and after. If it fails, the
// Container must not run.
func (t *Target) Complete(ctx context.Context, cgroup freezer.Cgroup) error {
	if t.notes == nil {
		return nil
	}
	c, err := reach.In(cgroup)
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.Go(func() error { return setLastPid(c.Namespace("pid"), t.notes.LastPid) })
	err = t.setFromOutside(c)
	if err := errors.Join(err, group.Wait()); err != nil {
		return err
	}
	return t.setFromInside(ctx, cgroup, c)
}

func (t *Target) setFromOutside(c reach.Container) error {
	n := t.notes
	return errors.Join(n.Sockets.Set(c), refillTerminals(c, n.Terminals), adjustFIFOs(c, t.idleFIFOs), refillFIFOs(c, n.Pipes.Unread), setThreads(c, n.CPUs, n.Threads))
}

// setFromInside has the processes make the calls that nobody can make for them. Most containers need none.
func (t *Target) setFromInside(ctx context.Context, cgroup freezer.Cgroup, c reach.Container) error {
	n := t.notes
	var replacements reach.Replacements
	defer replacements.Close()
	if err := errors.Join(openThreadFiles(c, t.threadFiles, &replacements), endPipes(c, n.Pipes.Ended, &replacements)); err != nil {
		return err
	}
	if len(replacements)+len(t.owners)+len(n.Sockets.Listeners)+len(n.Processes)+len(n.Stops) == 0 && !slices.ContainsFunc(n.Threads, threadState.needsCalls) {
		return nil
	}
	return tracee.HoldCopy(ctx, cgroup, func(halted tracee.Halted) error {
		return errors.Join(c.Replace(halted, replacements), setOwners(c, halted, t.owners), n.Sockets.ListenAgain(c, halted), setPolicies(c, halted, n.Threads), setMachineChecks(c, halted, n.Threads),
			setProcesses(c, halted, n.Processes), setStops(c, halted, n.Stops))
	})
}
