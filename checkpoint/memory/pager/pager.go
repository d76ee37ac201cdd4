// Package pager gives restored processes their memory from a local page file: at
// once where they touch it, and the rest in the background. It stands in for
// `criu lazy-pages`, whose images would have to be rewritten inside the pause.
//
// The work is done by a child process, the loader. When the last descriptor of a
// userfaultfd closes, missing pages read as zeros. So the Pager and its loader both
// hold each one, and whichever outlives the other kills the container.
package pager

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// What CRIU's restore speaks: on this socket in its work folder it sends each
// process's pid and userfaultfd, and then restoreFinished.
const (
	socketName      = "lazy-pages.socket"
	restoreFinished = 0x52535446
)

// Pager serves one container. Its methods are called in the order in which they stand, and Close at any time.
type Pager struct {
	loader *exec.Cmd
	link   link

	listener *net.UnixListener
	// accepted is closed when CRIU has handed over all that it will.
	accepted chan struct{}
	settled  chan struct{}
	done     chan struct{}
	closed   atomic.Bool

	mu sync.Mutex
	// held has the userfaultfd of each process that still lacks memory.
	held    map[int32]userfaultfd
	failure error
}

// Start starts the loader of a container, whose cgroup has that path in each hierarchy. It needs no images yet.
func Start(cgroupPath string) (*Pager, error) {
	ours, theirs, err := newLink()
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()
	loader := &exec.Cmd{Path: "/proc/self/exe", Args: []string{loaderName, cgroupPath}, Stdin: theirs, SysProcAttr: &unix.SysProcAttr{Setsid: true}}
	if err := loader.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the loader of memory: %w", err), ours.Close())
	}
	return &Pager{
		loader: loader, link: ours, held: map[int32]userfaultfd{},
		accepted: make(chan struct{}), settled: make(chan struct{}), done: make(chan struct{}),
	}, nil
}

// Listen waits for a restore whose work folder is dir, which has the staged memory and CRIU's final images.
//
// If a page cannot be placed, onFail must kill the container before it returns:
// after that, what is still missing reads as zeros.
func (p *Pager) Listen(dir string, onFail func(error)) error {
	// The folder's own path may be too long for a socket address.
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	if err := p.link.send(note{kind: noteOpen, text: dir}); err != nil {
		return fmt.Errorf("reach the loader of memory: %w", err)
	}
	if p.listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), socketName)}); err != nil {
		return err
	}
	p.listener.SetUnlinkOnClose(false)
	go func() {
		defer close(p.accepted)
		if err := p.accept(); err != nil {
			_ = p.fail(fmt.Errorf("talk to CRIU: %w", err)) // Settle returns it.
		}
	}()
	go func() {
		defer close(p.done)
		if err := p.follow(); err != nil && !p.closed.Load() {
			onFail(p.fail(err))
		}
		p.release()
	}()
	return nil
}

// Settle returns once every page of the restored, frozen container is accounted for.
func (p *Pager) Settle() error {
	<-p.accepted
	_ = p.link.send(note{kind: noteSettle}) // If the loader has ended, follow says why.
	select {
	case <-p.settled:
		return nil
	case <-p.done:
		return p.fail(errors.New("the pager was closed"))
	}
}

// Load begins to place all remaining memory.
func (p *Pager) Load() { _ = p.link.send(note{kind: noteLoad}) }

// Done is closed when a pager that listens has finished and released everything.
func (p *Pager) Done() <-chan struct{} { return p.done }

// Close stops serving. Kill the container first, unless it is loaded.
func (p *Pager) Close() {
	if repeated := p.closed.Swap(true); p.listener != nil {
		_ = p.loader.Process.Kill()
		<-p.done
	} else if !repeated {
		p.release()
	}
}

// fail ends the loader, and returns the first cause.
func (p *Pager) fail(cause error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failure == nil {
		p.failure = cause
		_ = p.loader.Process.Kill()
	}
	return p.failure
}

// follow returns nil when the loader has placed everything.
func (p *Pager) follow() error {
	for {
		n, err := p.link.receive()
		if err != nil {
			return fmt.Errorf("the loader of memory has ended: %w", err)
		}
		switch n.kind {
		case noteSettled:
			close(p.settled)
		case noteFilled:
			p.mu.Lock()
			p.held[n.pid].close()
			delete(p.held, n.pid)
			p.mu.Unlock()
		case noteFinished:
			return nil
		default:
			return errors.New(n.text)
		}
	}
}

func (p *Pager) release() {
	_ = p.loader.Process.Kill()
	_ = p.loader.Wait() // A shim reaps its children itself, so this may find none.
	_ = p.link.Close()
	if p.listener != nil {
		_ = p.listener.Close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, uffd := range p.held {
		uffd.close()
	}
	p.held = nil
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
		_, uffd, err := receiveWithDescriptor(conn, make([]byte, 1))
		if err != nil {
			return err
		} else if uffd == nil {
			return errors.New("a pid came without its userfaultfd")
		}
		p.adopt(pid, *uffd)
	}
}

func (p *Pager) adopt(pid int32, uffd userfaultfd) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held == nil {
		uffd.close() // Settle will fail, so the process never runs.
		return
	}
	p.held[pid] = uffd
	_ = p.link.send(note{kind: noteAdopt, pid: pid, uffd: &uffd})
}
