package pager

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/proc"
)

var pageSize = uint64(os.Getpagesize())

const (
	// faultPages are placed for one fault: few, since a thread is waiting.
	faultPages = 8
	// loadPages are placed between two looks at the faults.
	loadPages = 64

	// changePatience is about how long a thread takes to wake once its event has been read.
	changePatience = 50 * time.Microsecond
	// starvation is how long threads may keep the mappings changing before they are held, and for how long they then are.
	starvation = 10 * time.Millisecond
)

var (
	// errChanging means that the process is forking or changing its mappings.
	// The kernel places nothing until the event has been read.
	errChanging = errors.New("the address space is changing")
	errExited   = errors.New("the process has exited")
	errFilled   = errors.New("the process lacks nothing")
)

// space fills one address space. One goroutine reads its events, and places its pages or waits
// for its crew to, so no page is ever placed by an outdated picture of the mappings.
type space struct {
	uffd    userfaultfd
	loading *signal
	buffer  []byte
	staged  prefetcher
	crew    crew

	// mu is held but for the wait for a fault before loading begins.
	mu sync.Mutex
	debt
	// pid and threads are known once the restore has ended.
	pid     int
	threads threads
	faults  []uint64
	// changes and escaped are what catchUp has yet to apply.
	changes []change
	escaped int
	// quietAt is when no change was last seen to be under way.
	quietAt time.Time
}

func newSpace(uffd userfaultfd, pages *os.File, owed debt, loading *signal) (*space, error) {
	buffer, err := newBuffer(loadPages * pageSize)
	return &space{uffd: uffd, loading: loading, buffer: buffer, staged: prefetcher{pages: pages}, debt: owed, escaped: -1}, err
}

// newBuffer returns memory from which pages can be placed.
func newBuffer(bytes uint64) ([]byte, error) {
	return unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

func (s *space) close() {
	s.uffd.close()
	s.crew.close()
	_ = unix.Munmap(s.buffer)
	if s.threads != nil {
		s.threads.ResumeForks()
	}
}

// fill returns when the process lacks nothing, or has exited.
func (s *space) fill() error {
	for {
		s.mu.Lock()
		idle, err := s.step()
		s.mu.Unlock()
		if idle {
			err = s.poll(-1, s.loading.fd)
			s.quietAt = time.Now()
		}
		if errors.Is(err, errExited) || errors.Is(err, errFilled) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// step does a little of what is to be done. Until loading begins that is only to answer faults:
// CRIU may not have registered all memory yet, and the pause needs the CPU.
func (s *space) step() (idle bool, err error) {
	needsHold, err := s.readMessages()
	switch {
	case err != nil:
		return false, err
	case needsHold:
		err = s.whileHeld(s.serveAll)
	case len(s.changes)+len(s.faults) == 0 && !s.loading.isRaised():
		return true, nil
	default:
		if err = s.advance(); errors.Is(err, errChanging) && time.Since(s.quietAt) > starvation && s.loading.isRaised() {
			err = s.whileHeld(s.makeHeadway)
		}
	}
	if errors.Is(err, errChanging) {
		return false, s.poll(changePatience)
	}
	s.quietAt = time.Now()
	return false, err
}

// advance serves a fault, or else loads some memory.
func (s *space) advance() error {
	if len(s.changes) > 0 || len(s.lacking) == 0 {
		// With nothing lacking, a fork whose event is late may still have been made when something was.
		if err := s.catchUp(); err != nil {
			return err
		}
	}
	switch {
	case len(s.faults) > 0:
		return s.serveNext()
	case !s.loading.isRaised():
		return nil
	case len(s.lacking) == 0:
		return errFilled
	case len(s.busy) == 0 && s.crew.load(s.uffd, int(s.staged.pages.Fd()), &s.lacking):
		return nil
	}
	return s.load(s.nextToLoad())
}

func (s *space) serveAll() (err error) {
	for len(s.faults) > 0 && err == nil {
		err = s.serveNext()
	}
	return err
}

func (s *space) makeHeadway() (err error) {
	for began := time.Now(); err == nil && time.Since(began) < starvation; {
		err = s.advance()
	}
	return err
}

// nextToLoad returns some of what is lacking, of which there must be any.
func (s *space) nextToLoad() memory.Extent {
	for ; len(s.busy) > 0; s.busy = s.busy[1:] {
		wanted := s.busy[0]
		if i := s.lacking.FirstAfter(wanted.Address); i < len(s.lacking) && s.lacking[i].Address < wanted.End() {
			e := s.lacking[i].Clip(wanted.Address, wanted.End())
			return e.Clip(e.Address, e.Address+loadPages*pageSize)
		}
	}
	last := s.lacking[len(s.lacking)-1]
	return last.Clip(last.End()-min(last.Length, loadPages*pageSize), last.End())
}

// serveNext lets the thread of the oldest fault go on.
func (s *space) serveNext() error {
	s.crew.rest()
	address := s.faults[0]
	if e, ok := s.lacking.At(address, address+faultPages*pageSize); ok {
		if err := s.fetch(e); err != nil {
			return err
		}
	} else if errno := s.uffd.zero(address); errno == unix.EEXIST || errno == unix.ENOENT {
		s.uffd.wake(address) // The fault is older than the page, or than a munmap.
	} else if errno != 0 {
		return classify(errno)
	}
	s.faults = s.faults[1:]
	return nil
}

// fetch is like load, but waits for the disk.
func (s *space) fetch(e memory.Extent) error {
	if err := readStaged(s.staged.pages, s.buffer[:e.Length], e); err != nil {
		return err
	}
	return s.place(e)
}

// load places e, which no thread waits for. It returns to the faults while e is being fetched.
func (s *space) load(e memory.Extent) error {
	if ok, err := s.staged.tryRead(s.buffer[:e.Length], e); err != nil {
		return err
	} else if !ok {
		return s.poll(time.Millisecond)
	}
	return s.place(e)
}

// place settles at least the first page of e, which is in the buffer, unless it returns an error.
func (s *space) place(e memory.Extent) error {
	pages := s.buffer[:e.Length]
	placed, errno := s.uffd.copy(e.Address, pages)
	// ENOENT: the range spans two mappings, or a change began a moment ago. In that last case the
	// next try says EAGAIN, so a page is given up only after a second ENOENT.
	for errno == unix.ENOENT {
		lastTry := uint64(len(pages)) == pageSize
		pages = pages[:max(uint64(len(pages))/pageSize/2, 1)*pageSize]
		if placed, errno = s.uffd.copy(e.Address, pages); lastTry {
			break
		}
	}
	switch {
	case placed > 0:
	case errno != unix.EEXIST && errno != unix.ENOENT:
		return classify(errno)
	case s.isEnding():
		return errExited
	case errno == unix.EEXIST && s.isGuard(e.Address):
		placed = pageSize // MADV_GUARD_INSTALL has discarded it, without an event.
	default:
		return fmt.Errorf("the page at %#x has no place, and no event says why: %w", e.Address, errno)
	}
	s.lacking.Cut(e.Address, e.Address+placed)
	return nil
}

// isEnding reports whether the address space went while a page was being placed.
func (s *space) isEnding() bool { return s.uffd.probe(anyAddress) == unix.ESRCH }

func (s *space) isGuard(address uint64) (guard bool) {
	_ = descriptors.with(func() error { guard, _ = proc.PageHas(s.pid, address, proc.PageGuard); return nil })
	return guard
}

// poll waits for a message, for one of the other descriptors, or for that long unless it is negative.
func (s *space) poll(patience time.Duration, others ...int) error {
	fds := []unix.PollFd{{Fd: int32(s.uffd), Events: unix.POLLIN}}
	for _, fd := range others {
		fds = append(fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	var timeout *unix.Timespec
	if patience >= 0 {
		timeout = new(unix.NsecToTimespec(patience.Nanoseconds()))
	}
	if _, err := unix.Ppoll(fds, timeout, nil); !errors.Is(err, unix.EINTR) {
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
