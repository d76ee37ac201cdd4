// Package tracee makes system calls in the processes of a container,
// without letting any of their own code run.
package tracee

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const (
	stopPatience = 10 * time.Second
	pollInterval = 20 * time.Microsecond
	// eagerness is how long a wait spins. Most stops take less than the shortest sleep.
	eagerness = 30 * time.Microsecond
)

// HoldCopy calls use while every thread of a frozen cgroup is held by ptrace
// instead. If it fails, or this process dies, the container is killed: so it is
// for a restored copy that has not been committed to.
func HoldCopy(ctx context.Context, cgroup freezer.Cgroup, use func(Halted) error) error {
	return proc.OnSpareThread(func() error { return newHalted(unix.PTRACE_O_EXITKILL).hold(ctx, cgroup, use) })
}

// HoldOriginal is HoldCopy for a container that must survive. It is frozen again also if use fails.
func HoldOriginal(ctx context.Context, cgroup freezer.Cgroup, use func(Halted) error) error {
	var failure error
	err := proc.OnSpareThread(func() error {
		return newHalted(0).hold(ctx, cgroup, func(h Halted) error { failure = use(h); return nil })
	})
	return errors.Join(failure, err)
}

// hold needs a spare thread, whose end lets go of all that it traces. It leaves the threads to that if it fails.
func (h Halted) hold(ctx context.Context, cgroup freezer.Cgroup, use func(Halted) error) error {
	pids, err := cgroup.Pids()
	if err != nil {
		return err
	}
	seized := map[int][]int{}
	for _, pid := range pids {
		if seized[pid], err = proc.Threads(pid); err != nil {
			return err
		}
		for _, tid := range seized[pid] {
			if err := h.seize(tid); err != nil {
				return err
			}
		}
	}
	if err := cgroup.Thaw(); err != nil {
		return err
	}
	deadline := time.Now().Add(stopPatience)
	for pid, threads := range seized {
		for _, tid := range threads {
			err = errors.Join(err, h.collect(pid, tid, deadline))
		}
	}
	if err == nil {
		err = use(h)
	}
	if err := errors.Join(err, cgroup.Freeze(ctx)); err != nil {
		return err
	}
	h.release()
	// On cgroup v1 a thread wakes for a moment, in the kernel, to be frozen again.
	return cgroup.Freeze(ctx)
}

func ptrace(request, tid int, address, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), address, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

var (
	errEnded = errors.New("it has ended")
	errLate  = errors.New("it did not stop in time")
)

func awaitStop(tid int) (unix.WaitStatus, error) {
	return awaitStopUntil(tid, time.Now().Add(stopPatience))
}

// awaitStopUntil polls, because a leader that is killed is not reported until its other
// threads have been reaped.
func awaitStopUntil(tid int, deadline time.Time) (status unix.WaitStatus, err error) {
	for eager := time.Now().Add(eagerness); ; {
		if stopped, err := unix.Wait4(tid, &status, unix.WALL|unix.WNOHANG, nil); err != nil {
			return status, err
		} else if stopped == tid && status.Stopped() {
			return status, nil
		} else if stopped == tid {
			return status, fmt.Errorf("thread %d: %w", tid, errEnded)
		} else if time.Now().After(deadline) {
			return status, fmt.Errorf("thread %d: %w", tid, errLate)
		} else if time.Now().Before(eager) {
			continue
		}
		_ = unix.Nanosleep(new(unix.NsecToTimespec(pollInterval.Nanoseconds())), nil)
	}
}
