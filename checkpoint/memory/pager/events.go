package pager

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// threads can keep the threads of a process from running their own code.
type threads interface {
	// Hold lets each finish at most the system call that it is in, until Release.
	Hold() error
	// FailForks makes the forks that are under way fail, until Release. The program does not
	// see that: their threads stay held until ResumeForks, and then begin them again.
	FailForks() error
	Release() error
	ResumeForks()
}

// readMessages takes what has arrived. The result is whether the threads must be held to go on.
func (s *space) readMessages() (needsHold bool, err error) {
	for {
		m, ok, err := s.uffd.readUnlessFork()
		if errors.Is(err, errForkWaits) {
			return true, nil
		} else if !ok {
			return false, err
		}
		if err := s.note(m); err != nil {
			return false, err
		}
		if m.event == eventRemap {
			if move := s.changes[len(s.changes)-1]; s.lacking.Overlaps(move.from) || s.lacking.Overlaps(move.to) {
				s.escaped = len(s.changes) - 1
				return true, nil
			}
			s.changes = s.changes[:len(s.changes)-1]
		}
		if len(s.changes) > 0 && time.Since(s.quietAt) > starvation {
			return false, nil
		}
	}
}

func (s *space) note(m message) error {
	switch m.event {
	case eventPagefault:
		s.faults = append(s.faults, m.args[1]&^(pageSize-1))
	case eventRemap, eventRemove, eventUnmap:
		s.changes = append(s.changes, changeOf(m))
	default:
		return fmt.Errorf("unexpected userfaultfd event %#x", m.event)
	}
	return nil
}

// catchUp applies the changes that were read, or returns errChanging if others are under way.
func (s *space) catchUp() error {
	if errno := s.uffd.probe(anyAddress); errno == unix.EAGAIN || errno == unix.ESRCH {
		return classify(errno)
	}
	if len(s.changes) == 0 {
		return nil
	}
	registered := func(address uint64) bool { return s.uffd.probe(address) != unix.ENOENT }
	moved := changes{s.changes, s.escaped, registered}.apply(&s.lacking)
	s.changes, s.escaped = s.changes[:0], -1
	for _, e := range moved {
		if !registered(e.Address) && s.uffd.probe(anyAddress) != unix.EAGAIN {
			return fmt.Errorf("the memory that was moved to %#x is no longer there, and no event says where it is", e.Address)
		}
	}
	return nil
}

// whileHeld reads until no change is under way, and then calls do.
//
// A fork is not let through. Its child would need a copy of its own of each page that is still lacking,
// where it would have shared the page, and nothing would tell which changes came before it.
func (s *space) whileHeld(do func() error) (err error) {
	if s.threads == nil {
		return errors.New("its mappings changed during the restore")
	}
	if err := s.threads.Hold(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.threads.Release()) }()
	for {
		m, ok, err := s.uffd.readUnlessFork()
		switch {
		case errors.Is(err, errForkWaits):
			err = s.failFork()
		case ok:
			err = s.note(m)
		case err == nil:
			if err = s.catchUp(); err == nil {
				return do()
			} else if errors.Is(err, errChanging) {
				err = s.poll(changePatience)
			}
		}
		if err != nil {
			return err
		}
	}
}

// forkPatience is far more than a fork takes to fail, also under a small CPU limit.
const forkPatience = time.Minute

// failFork reads one message, and if that is a fork's, returns once the fork has failed.
func (s *space) failFork() error {
	if err := s.threads.FailForks(); err != nil {
		return err
	}
	var m message
	var ok bool
	if err := descriptors.with(func() (err error) { m, ok, err = s.uffd.read(); return err }); !ok {
		return err
	} else if m.event != eventFork {
		return s.note(m)
	}
	child := userfaultfd(uint32(m.args[0]))
	for deadline := time.Now().Add(forkPatience); child.probe(anyAddress) != unix.ESRCH; time.Sleep(changePatience) {
		if time.Now().After(deadline) {
			return errors.New("it has forked, and that could not be put off") // The child's descriptor stays open until it is killed.
		}
	}
	child.close()
	return nil
}
