package carry

import (
	"errors"
	"fmt"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/affinity"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
)

// gathering is how the threads of a container were put on one CPU for its dump.
type gathering struct {
	On affinity.CPUs
	// Pinned holds the CPUs of those that could not use all of the container's, by their IDs on the node. They are left alone: the
	// kernel remembers the CPUs that each has asked for, and shows only those that the container has just now.
	Pinned map[int][]int
}

// listThreads notes each process's threads, and their CPUs.
func (s *Source) listThreads(c reach.Container, _ *reach.Holdings) (err error) {
	if s.notes.CPUs, err = cpusOf(c.First()); err != nil {
		return err
	} else if s.knownCPUs > 0 {
		s.notes.CPUs.Limit = min(s.notes.CPUs.Limit, s.knownCPUs)
	}
	s.threads, s.pinned = map[int][]int{}, map[int][]int{}
	for inner, pid := range c {
		if s.threads[inner], err = proc.Threads(pid); err != nil {
			return err
		}
		for _, tid := range s.threads[inner] {
			if own, err := s.notes.CPUs.pinning(tid); err != nil {
				return fmt.Errorf("a thread of %s: %w", reach.Title(pid), err)
			} else if len(own) > 0 {
				s.pinned[tid] = own
			}
		}
	}
	return nil
}

// Gather puts the threads on one CPU, until Undo. It follows Begin.
func (s *Source) Gather() error {
	s.taken.Gathering = gathering{affinity.CPUs(s.notes.CPUs.Allowed).PickOne(), s.pinned}
	if err := s.recordTaken(); err != nil {
		return err
	}
	for _, tids := range s.threads {
		for _, tid := range tids {
			if s.pinned[tid] == nil {
				_ = s.taken.Gathering.On.Set(tid) // The kubelet may have taken that CPU away, which costs only time.
			}
		}
	}
	return nil
}

// disperse also finds the threads that have begun since, which they can if CRIU was killed.
func (g gathering) disperse(cgroup freezer.Cgroup) error {
	if g.On == nil {
		return nil
	}
	pids, err := cgroup.Pids()
	for _, pid := range pids {
		tids, _ := proc.Threads(pid) // It may have ended.
		for _, tid := range tids {
			if g.Pinned[tid] != nil {
				continue
			}
			if failure := affinity.CPUs(nil).Set(tid); !proc.Gone(failure) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}
