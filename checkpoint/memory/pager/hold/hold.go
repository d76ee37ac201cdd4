// Package hold keeps the threads of a running container from their own code for a moment, and puts
// off its forks. The program notices nothing but time.
package hold

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const (
	// stillPatience bounds the wait for threads to stop or sleep. One that waits for a page inside a system call spins.
	stillPatience = 20 * time.Millisecond
	closePatience = 5 * time.Second
)

// Holder serves one container, and one of its processes at a time.
type Holder struct {
	cgroup freezer.Cgroup
	// limitFile has the most tasks that the container may have.
	limitFile string
	turn      sync.Mutex
	tracer    *tracer
}

// New takes the path of the container's cgroup in each hierarchy.
func New(cgroupPath string) *Holder {
	return &Holder{cgroup: freezer.At(cgroupPath), limitFile: filepath.Join(freezer.FolderAt(cgroupPath, "pids"), "pids.max"), tracer: startTracer()}
}

// Check fails if forks could not be put off.
func (h *Holder) Check() error {
	if _, err := os.Stat(h.limitFile); err != nil {
		return fmt.Errorf("the container needs the pids cgroup controller: %w", err)
	}
	return nil
}

// Process holds the threads of one process.
type Process struct {
	*Holder
	pid int
	// withFiles is called around all that opens a file.
	withFiles func(func() error) error
	// limit is the container's own, while forks fail.
	limit []byte
}

// Process takes a pid of this node.
func (h *Holder) Process(pid int, withFiles func(func() error) error) *Process {
	return &Process{Holder: h, pid: pid, withFiles: withFiles}
}

// Hold lets each thread finish at most the system call that it is in. Unless it fails, call Release.
func (p *Process) Hold() error {
	p.turn.Lock()
	err := p.withFiles(func() error { return p.seize(func() ([]int, error) { return []int{p.pid}, nil }) })
	if err != nil {
		return errors.Join(err, p.Release())
	}
	return nil
}

// seize looks again until it finds no new thread.
func (p *Process) seize(list func() ([]int, error)) error {
	for found := true; found; {
		pids, err := list()
		if err != nil {
			return err
		}
		found = false
		for _, pid := range pids {
			tids, _ := proc.Threads(pid) // It may have ended.
			found = p.tracer.seize(pid, tids) || found
		}
	}
	return nil
}

// FailForks makes each fork fail that has copied its memory and not yet added its task. The limit that does
// this is the whole container's, so all of that is held, and whatever fails meanwhile is begun again.
func (p *Process) FailForks() error {
	if p.limit != nil {
		return nil
	}
	return p.withFiles(func() error {
		// A thread that still runs may be about to make another.
		for deadline, still := time.Now().Add(stillPatience), false; !still; {
			if err := p.seize(p.cgroup.Pids); err != nil {
				return err
			}
			if still = p.tracer.noteCalls() || time.Now().After(deadline); !still {
				time.Sleep(pollInterval)
			}
		}
		limit, err := os.ReadFile(p.limitFile)
		if err := errors.Join(err, p.seize(p.cgroup.Pids)); err != nil {
			return err
		}
		p.limit = limit
		p.tracer.expectFailures(p.pid)
		return os.WriteFile(p.limitFile, []byte("0"), 0)
	})
}

// Release lets the threads go, but for those of the process whose forks have failed.
func (p *Process) Release() (err error) {
	defer p.turn.Unlock()
	if p.limit != nil {
		err = p.withFiles(func() error { return os.WriteFile(p.limitFile, p.limit, 0) })
		p.limit = nil
	}
	p.tracer.release()
	return err
}

// ResumeForks lets those go too.
func (p *Process) ResumeForks() { p.tracer.resumeForks(p.pid) }

// Close waits for the threads that have yet to leave the kernel, where a fork of theirs may have failed.
// One that takes longer is in some other call, and is let go when this process ends.
func (h *Holder) Close() { h.tracer.drain(closePatience) }
