package lazy

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

var pageSize = uint64(os.Getpagesize())

const (
	// faultPages are placed for one fault: few, since a thread is waiting.
	faultPages = 8
	// loadPages are placed between two looks at the faults.
	loadPages = 64
)

var (
	// errChanging means that the process is forking or changing its mappings.
	// The kernel places nothing until the event has been read.
	errChanging = errors.New("the address space is changing")
	errExited   = errors.New("the process has exited")
)

// space fills one address space. One goroutine reads its events and places its
// pages, so no page is ever placed by an outdated picture of the mappings.
type space struct {
	pager   *Pager
	uffd    userfaultfd
	lacking extents
	// busy are the addresses to load before the others.
	busy   []memory.Extent
	faults []uint64
	buffer []byte
	staged prefetcher
}

// fill returns when the process lacks nothing, or has exited.
func (s *space) fill() error {
	buffer, err := unix.Mmap(-1, 0, int(loadPages*pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(buffer) }()
	s.buffer, s.staged.pages = buffer, s.pager.image.Pages

	for {
		if err := s.readMessages(); err != nil {
			return err
		}
		switch phase := s.pager.currentPhase(); {
		case phase == phaseClosed:
			return nil
		case len(s.faults) > 0:
			if err = s.serve(s.faults[0]); err == nil {
				s.faults = s.faults[1:]
			}
		case phase == phaseServing:
			err = s.poll(-1, s.pager.phaseChanged)
		case len(s.lacking) == 0:
			return nil
		default:
			err = s.load(s.nextToLoad())
		}
		if errors.Is(err, errChanging) {
			err = s.poll(1)
		}
		if errors.Is(err, errExited) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// nextToLoad returns some of what is lacking, of which there must be any.
func (s *space) nextToLoad() memory.Extent {
	for ; len(s.busy) > 0; s.busy = s.busy[1:] {
		wanted := s.busy[0]
		if i := s.lacking.firstAfter(wanted.Address); i < len(s.lacking) && s.lacking[i].Address < wanted.End() {
			e := clip(s.lacking[i], wanted.Address, wanted.End())
			return clip(e, e.Address, e.Address+loadPages*pageSize)
		}
	}
	last := s.lacking[len(s.lacking)-1]
	return clip(last, last.End()-min(last.Length, loadPages*pageSize), last.End())
}

func (s *space) readMessages() error {
	for {
		m, ok, err := s.uffd.read()
		if !ok {
			return err
		}
		switch m.event {
		case eventPagefault:
			s.faults = append(s.faults, m.args[1]&^(pageSize-1))
		case eventFork:
			s.pager.adopt(userfaultfd(uint32(m.args[0])), slices.Clone(s.lacking), nil)
		case eventRemap:
			s.lacking.move(m.args[0], m.args[1], m.args[2])
		case eventRemove, eventUnmap:
			s.lacking.cut(m.args[0], m.args[1])
		default:
			return fmt.Errorf("unknown userfaultfd event %#x", m.event)
		}
	}
}

// serve lets the thread that faulted at address go on.
func (s *space) serve(address uint64) error {
	if e, ok := s.lacking.from(address, faultPages*pageSize); ok {
		if err := readStaged(s.pager.image.Pages, s.buffer[:e.Length], e); err != nil {
			return err
		}
		return s.place(e)
	}
	switch errno := s.uffd.zero(address); errno {
	case 0:
		return nil
	case unix.EEXIST, unix.ENOENT:
		s.uffd.wake(address)
		return nil
	default:
		return classify(errno)
	}
}

// load places e, which no thread waits for. It returns to the faults while e is being fetched.
func (s *space) load(e memory.Extent) error {
	if ok, err := s.staged.tryRead(s.buffer[:e.Length], e); err != nil {
		return err
	} else if !ok {
		return s.poll(1)
	}
	return s.place(e)
}

// place settles at least the first page of e, which is in the buffer, unless it returns an error.
func (s *space) place(e memory.Extent) error {
	pages := s.buffer[:e.Length]
	placed, errno := s.uffd.copy(e.Address, pages)
	// ENOENT: the range spans two mappings, or lies in one that CRIU restored
	// whole, or an mremap began a moment ago. In that last case the next try says
	// EAGAIN, so a page is given up only after a second ENOENT.
	for errno == unix.ENOENT {
		lastTry := uint64(len(pages)) == pageSize
		pages = pages[:max(uint64(len(pages))/pageSize/2, 1)*pageSize]
		if placed, errno = s.uffd.copy(e.Address, pages); lastTry {
			break
		}
	}
	switch {
	case placed > 0:
	case errno == unix.EEXIST, errno == unix.ENOENT:
		// CRIU has restored this page itself, as it does the top of each stack.
		placed = pageSize
		s.uffd.wake(e.Address)
	default:
		return classify(errno)
	}
	s.lacking.cut(e.Address, e.Address+placed)
	return nil
}

// poll waits for a message, for one of the other descriptors, or for that many
// milliseconds.
func (s *space) poll(milliseconds int, others ...int) error {
	fds := []unix.PollFd{{Fd: int32(s.uffd), Events: unix.POLLIN}}
	for _, fd := range others {
		fds = append(fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	if _, err := unix.Poll(fds, milliseconds); !errors.Is(err, unix.EINTR) {
		return err
	}
	return nil
}

func classify(errno unix.Errno) error {
	switch errno {
	case unix.EAGAIN, unix.EINTR:
		return errChanging
	case unix.ESRCH:
		return errExited
	default:
		return fmt.Errorf("place a page: %w", errno)
	}
}
