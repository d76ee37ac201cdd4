package carry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// Source reads one container. Its methods are called in this order, and Close also after an error.
type Source struct {
	dir         criu.Dir
	knownCPUs   int
	foresight   foresight
	heldEarlier reach.Holdings
	// asked holds the processes that Question has reached, by their pids on the node.
	asked map[int]bool
	// threads holds each process's, by its inner pid, and pinned is gathering.Pinned.
	threads, pinned map[int][]int
	notes           notes
	// taken is what the original has lost for the dump's sake.
	taken notes
	// reading is what goes on beside the dump.
	reading errgroup.Group
}

// NewSource takes the work folder of the container's dump, and how many CPUs its programs know of, or 0 for this machine's.
func NewSource(dir criu.Dir, knownCPUs int) *Source {
	return &Source{dir: dir, knownCPUs: knownCPUs, notes: notes{Version: notesVersion}, taken: notes{Version: notesVersion}}
}

// Foresee does, while the processes still run, what takes longer the more memory and sockets they have.
func (s *Source) Foresee(cgroup freezer.Cgroup) {
	c, _ := reach.In(cgroup) // What is missed here is done in the pause.
	s.foresight = foresee(slices.Collect(maps.Values(c)))
	if held, err := c.Holdings(); err == nil {
		s.heldEarlier = *held
	}
}

// Question asks the halted processes what no file shows. Call it again if they have run since.
func (s *Source) Question(halted tracee.Halted, pids []int) error {
	s.notes.Processes, s.notes.Stops, s.asked = nil, nil, map[int]bool{}
	if len(pids) == 0 {
		return nil
	}
	semaphores, err := listSemaphores(pids[0])
	if err != nil && !proc.Gone(err) {
		return err
	}
	for _, pid := range pids {
		if !halted.Has(pid) {
			continue // It is ending, or waits in vfork and will be halted again.
		}
		s.asked[pid] = true
		if err := s.question(halted, pid, semaphores); err != nil && !proc.Gone(err) {
			return fmt.Errorf("ask %s for its state: %w", reach.Title(pid), err)
		}
	}
	return nil
}

func (s *Source) question(halted tracee.Halted, pid int, semaphores []semaphore) error {
	state, err := askProcess(halted, pid, s.foresight[pid], semaphores)
	if err != nil {
		return err
	}
	if state.isNoteworthy() {
		s.notes.Processes = append(s.notes.Processes, state)
	}
	// It may have been continued since it was halted.
	if halted.IsStopped(pid) && !isPending(pid, unix.SIGCONT) {
		stopped, err := readStop(halted, pid)
		s.notes.Stops = append(s.notes.Stops, stopped)
		return err
	}
	return nil
}

// Begin readies the frozen container for its dump, and starts to read what the dump does not disturb.
func (s *Source) Begin(cgroup freezer.Cgroup, tables proc.Tables) error {
	c, err := reach.In(cgroup)
	if err != nil {
		return err
	}
	for _, pid := range c {
		if !s.asked[pid] {
			return fmt.Errorf("%s did not stop before the freeze", reach.Title(pid))
		}
	}
	held, err := c.HoldingsIn(tables, &s.heldEarlier)
	if err != nil {
		return err
	}
	s.notes.ProcFiles = held.ProcFiles
	takeCorks := func(c reach.Container, held *reach.Holdings) error {
		return s.taken.Sockets.TakeCorks(c, held, s.recordTaken)
	}
	for _, step := range []func(reach.Container, *reach.Holdings) error{s.listThreads, s.notes.Sockets.Read, s.readPipes, takeCorks, s.takeTerminals, s.takeStops} {
		if err := step(c, held); err != nil {
			return err
		}
	}
	s.reading.Go(func() error { return s.notes.Sockets.ReadTCP(c, held) })
	s.reading.Go(func() (err error) {
		s.notes.LastPid, err = lastPid(c)
		return err
	})
	s.reading.Go(func() error { return s.readThreads(c) })
	return nil
}

// Finish adds the notes to the images of the dump.
func (s *Source) Finish() error {
	if err := s.reading.Wait(); err != nil {
		return err
	}
	return format.Save(notesFile(s.dir.Images()), &s.notes)
}

// Close waits for what is still being read.
func (s *Source) Close() { _ = s.reading.Wait() }

// takenFile is not inside the folder, whose time tells the Kubelet engine when the dump began.
func takenFile(dir criu.Dir) string { return string(dir) + ".taken" }

// recordTaken lets Undo work in another process.
func (s *Source) recordTaken() error { return format.Save(takenFile(s.dir), &s.taken) }

// Undo gives a frozen container back what a Source with that folder took, at most once. No dump may be running.
func Undo(ctx context.Context, cgroup freezer.Cgroup, dir criu.Dir) error {
	taken, err := format.Load(takenFile(dir))
	if taken == nil && err == nil {
		return nil
	}
	// This much may be repeated, and so is done even if this process dies in between.
	if err == nil {
		err = taken.Gathering.disperse(cgroup)
	}
	if err := errors.Join(err, os.Remove(takenFile(dir))); err != nil || len(taken.Sockets.Sockets)+len(taken.Terminals)+len(taken.Stops) == 0 {
		return err
	}
	c, err := reach.In(cgroup)
	if err != nil {
		return err
	}
	err = errors.Join(taken.Sockets.Set(c), refillTerminals(c, taken.Terminals))
	if len(taken.Stops) == 0 {
		return err
	}
	return errors.Join(err, loosenStops(c, taken.Stops),
		tracee.HoldOriginal(ctx, cgroup, func(halted tracee.Halted) error { return setStops(c, halted, taken.Stops) }))
}
