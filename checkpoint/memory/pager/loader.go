package pager

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/memory/pager/hold"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// loaderName is the name under which this program starts itself as the loader.
const loaderName = "drover-loader"

func init() {
	if os.Args[0] == loaderName {
		runLoader(os.Args[1])
	}
}

// loader fills the address spaces of one container. It is a process of its own, since it
// traces threads, whose stops a shim's reaper would take, and limits its descriptors.
type loader struct {
	link    link
	cgroup  freezer.Cgroup
	holder  *hold.Holder
	loading *signal

	images  image.Dir
	staged  *memory.Image
	spaces  map[int32]*space
	filling sync.WaitGroup
}

// runLoader never returns.
func runLoader(cgroupPath string) {
	image.Warm()
	l := &loader{cgroup: freezer.At(cgroupPath), holder: hold.New(cgroupPath), spaces: map[int32]*space{}}
	var err error
	if l.link, err = linkOver(os.Stdin); err != nil {
		os.Exit(1)
	}
	if l.loading, err = newSignal(); err == nil {
		err = descriptors.ration()
	}
	for err == nil {
		err = l.obey()
	}
	l.fail(err)
}

// fail leaves the kill to the pager, unless that is gone.
func (l *loader) fail(cause error) {
	if l.link.send(note{kind: noteFailed, text: cause.Error()}) == nil {
		// It may go before it has read that. If not, it ends this process after the container.
		for _, err := l.link.receive(); err == nil; _, err = l.link.receive() {
		}
	}
	_ = descriptors.with(l.cgroup.Kill)
	os.Exit(1)
}

func (l *loader) obey() error {
	if err := l.link.awaitNote(); err != nil {
		return err
	}
	var n note
	err := descriptors.with(func() (err error) { n, err = l.link.receive(); return err })
	switch n.kind {
	case noteOpen:
		l.images = image.Dir(filepath.Join(n.text, "images"))
		err = descriptors.with(func() (err error) { l.staged, err = memory.Open(n.text); return err })
	case noteAdopt:
		err = descriptors.with(func() error { return l.adopt(n) })
	case noteSettle:
		if err = l.settle(); err == nil {
			err = l.link.send(note{kind: noteSettled})
		}
	case noteLoad:
		l.loading.raise()
		go func() {
			l.filling.Wait()
			l.holder.Close()
			_ = l.link.send(note{kind: noteFinished})
		}()
	}
	return err
}

func (l *loader) adopt(n note) error {
	if n.uffd == nil {
		return fmt.Errorf("the userfaultfd of process %d did not arrive", n.pid)
	}
	owed, err := account(l.images, l.staged, n.pid)
	if err != nil {
		return fmt.Errorf("the memory of process %d: %w", n.pid, err)
	}
	s, err := newSpace(*n.uffd, l.staged.Pages, owed, l.loading)
	if err != nil {
		return err
	}
	l.spaces[n.pid] = s
	l.filling.Go(func() {
		if err := s.fill(); err != nil {
			l.fail(fmt.Errorf("process %d: %w", n.pid, err))
		}
		s.close()
		_ = l.link.send(note{kind: noteFilled, pid: n.pid})
	})
	return nil
}

func (l *loader) settle() error {
	var pids map[int]int
	err := descriptors.with(func() (err error) { pids, err = l.cgroup.PidsByInnerPid(); return err })
	if err := errors.Join(err, l.holder.Check()); err != nil {
		return err
	}
	for innerPid, staged := range l.staged.Processes {
		s, pid := l.spaces[innerPid], pids[int(innerPid)]
		if s == nil && len(staged) == 0 {
			continue // A zombie.
		} else if s == nil || pid == 0 {
			return fmt.Errorf("process %d has staged memory, and was not restored lazily", innerPid)
		}
		if err := s.settle(pid, l.holder.Process(pid, descriptors.with)); err != nil {
			return fmt.Errorf("the memory of process %d: %w", innerPid, err)
		}
	}
	return nil
}

// signal is an eventfd that is readable once it has been raised.
type signal struct {
	fd     int
	raised atomic.Bool
}

func newSignal() (*signal, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	return &signal{fd: fd}, err
}

func (s *signal) raise() {
	if !s.raised.Swap(true) {
		_, _ = unix.Write(s.fd, binary.NativeEndian.AppendUint64(nil, 1))
	}
}

func (s *signal) isRaised() bool { return s.raised.Load() }
