// Package lazy gives restored processes their memory from a local page file: at
// once where they touch it, and the rest in the background. It stands in for
// `criu lazy-pages`, whose images would have to be rewritten inside the pause.
package lazy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

// What CRIU's restore speaks: on this socket in its work folder it sends each
// process's pid and userfaultfd, and then restoreFinished.
const (
	socketName      = "lazy-pages.socket"
	restoreFinished = 0x52535446
)

type phase int32

const (
	// phaseServing answers faults only: CRIU may not have registered all memory
	// yet, and the pause needs the CPU.
	phaseServing phase = iota
	phaseLoading
	phaseClosed
)

// Pager serves one container.
type Pager struct {
	image    *memory.Image
	listener *net.UnixListener
	onFail   func(error)
	// deadman is nil unless the container's cgroup is known.
	deadman *deadman

	phase atomic.Int32
	// phaseChanged is an eventfd that is readable once phaseServing is over.
	phaseChanged int
	// mu keeps phaseChanged open while it is signalled.
	mu      sync.Mutex
	workers sync.WaitGroup
	done    chan struct{}
}

// Listen waits for a restore whose work folder is dir, and takes over image.
//
// If a page cannot be placed, onFail must kill the container before it returns:
// after that, what is still missing reads as zeros.
func Listen(dir string, image *memory.Image, onFail func(error)) (*Pager, error) {
	return listen(dir, image, nil, onFail)
}

// ListenFor is like Listen for the container in a cgroup, which is given as a folder.
// If this process dies before the container has all its memory, so does the
// container, without having read a page that is missing.
func ListenFor(cgroup, dir string, image *memory.Image, onFail func(error)) (*Pager, error) {
	standby, err := Prepare(cgroup)
	if err != nil {
		return nil, err
	}
	defer standby.Close()
	return standby.Listen(dir, image, onFail)
}

// Standby is the part of ListenFor that needs no image: it has started a process.
type Standby struct{ deadman atomic.Pointer[deadman] }

// Prepare takes the cgroup of ListenFor. Close the result.
func Prepare(cgroup string) (*Standby, error) {
	deadman, err := startDeadman(cgroup)
	s := &Standby{}
	s.deadman.Store(deadman)
	return s, err
}

// Listen does the rest of ListenFor, once.
func (s *Standby) Listen(dir string, image *memory.Image, onFail func(error)) (*Pager, error) {
	deadman := s.deadman.Swap(nil)
	if deadman == nil {
		return nil, errors.New("the pager's standby was used or closed")
	}
	p, err := listen(dir, image, deadman, onFail)
	if err != nil {
		deadman.dismiss()
	}
	return p, err
}

// Close ends the process, unless a Pager has it.
func (s *Standby) Close() {
	if deadman := s.deadman.Swap(nil); deadman != nil {
		deadman.dismiss()
	}
}

func listen(dir string, image *memory.Image, deadman *deadman, onFail func(error)) (*Pager, error) {
	// The folder's own path may be too long for a socket address.
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = folder.Close() }()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), socketName)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	p := &Pager{image: image, listener: listener, onFail: onFail, deadman: deadman, done: make(chan struct{})}
	if p.phaseChanged, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	p.workers.Go(func() {
		if err := p.accept(); err != nil && p.currentPhase() != phaseClosed {
			p.onFail(fmt.Errorf("talk to CRIU: %w", err))
		}
	})
	return p, nil
}

// Load begins to place all remaining memory. Call it after the restore.
func (p *Pager) Load() { p.enter(phaseLoading) }

// Close stops serving. Kill the container first, unless it is loaded.
func (p *Pager) Close() {
	p.enter(phaseClosed)
	_ = p.listener.Close()
	<-p.done
}

// Done is closed when the pager has finished and released everything.
func (p *Pager) Done() <-chan struct{} { return p.done }

func (p *Pager) currentPhase() phase { return phase(p.phase.Load()) }

func (p *Pager) enter(next phase) {
	p.mu.Lock()
	defer p.mu.Unlock()
	previous := p.currentPhase()
	p.phase.Store(int32(max(previous, next)))
	if previous != phaseServing {
		return
	}
	_, _ = unix.Write(p.phaseChanged, binary.NativeEndian.AppendUint64(nil, 1))
	go func() {
		p.workers.Wait()
		if p.deadman != nil {
			p.deadman.dismiss()
		}
		_ = unix.Close(p.phaseChanged)
		_ = p.image.Pages.Close()
		close(p.done)
	}()
}

func (p *Pager) accept() error {
	conn, err := p.listener.AcceptUnix()
	_ = p.listener.Close()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	for {
		var pid int32
		if err := binary.Read(conn, binary.NativeEndian, &pid); errors.Is(err, io.EOF) || pid == restoreFinished {
			return nil // If the restore has failed, CRIU says why.
		} else if err != nil {
			return err
		}
		if pid < 0 {
			continue // A zombie.
		}
		uffd, err := receiveDescriptor(conn)
		if err != nil {
			return err
		}
		lacking, ok := p.image.Processes[pid]
		if !ok {
			_ = unix.Close(uffd)
			return fmt.Errorf("no memory was staged for process %d", pid)
		}
		p.adopt(userfaultfd(uffd), lacking, p.image.Busy[pid])
	}
}

func (p *Pager) adopt(uffd userfaultfd, lacking extents, busy []memory.Extent) {
	release := func() {}
	if p.deadman != nil {
		// A container that is well is not killed for want of this protection.
		if kept, err := p.deadman.keep(uffd); err == nil {
			release = kept
		}
	}
	p.workers.Go(func() {
		defer release()
		if err := (&space{pager: p, uffd: uffd, lacking: lacking, busy: busy}).fill(); err != nil {
			p.onFail(err)
		}
		_ = unix.Close(int(uffd))
	})
}

func receiveDescriptor(conn *net.UnixConn) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return 0, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) != 1 {
		return 0, errors.Join(errors.New("a pid came without its userfaultfd"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return 0, err
	}
	return fds[0], nil
}
