// Package tracee makes system calls in the processes of a container,
// without letting any of their own code run.
package tracee

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/freezer"
)

const (
	stopPatience = 10 * time.Second
	pollInterval = 20 * time.Microsecond
)

// WithStopped calls use while every thread of a frozen cgroup is held by ptrace
// instead. If it fails, or this process dies, the container is killed: so it is
// for a restored copy that has not been committed to.
func WithStopped(ctx context.Context, cgroup freezer.Cgroup, use func() error) error {
	return onOwnThread(func() error { return trace(ctx, cgroup, use) })
}

// onOwnThread calls do on a thread that then ends. A tracer is a thread, and its end lets go of all that it holds.
func onOwnThread(do func() error) error {
	done := make(chan error)
	go func() {
		// The main thread would not end with the goroutine.
		if runtime.LockOSThread(); unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done <- onOwnThread(do)
			return
		}
		done <- do()
	}()
	return <-done
}

func trace(ctx context.Context, cgroup freezer.Cgroup, use func() error) error {
	threads, err := listThreads(cgroup)
	if err != nil {
		return err
	}
	for _, tid := range threads {
		if err := errors.Join(ptrace(unix.PTRACE_SEIZE, tid, 0, unix.PTRACE_O_EXITKILL|unix.PTRACE_O_TRACESYSGOOD), unix.PtraceInterrupt(tid)); err != nil {
			return fmt.Errorf("stop thread %d: %w", tid, err)
		}
	}
	if err := cgroup.Thaw(); err != nil {
		return err
	}
	for _, tid := range threads {
		if _, err := awaitStop(tid); err != nil {
			return err
		}
	}
	if err := use(); err != nil {
		return err
	}
	if err := cgroup.Freeze(ctx); err != nil {
		return err
	}
	for _, tid := range threads {
		if err := unix.PtraceDetach(tid); err != nil {
			return fmt.Errorf("let go of thread %d: %w", tid, err)
		}
	}
	// On cgroup v1 a thread wakes for a moment, in the kernel, to be frozen again.
	return cgroup.Freeze(ctx)
}

func listThreads(cgroup freezer.Cgroup) ([]int, error) {
	pids, err := cgroup.Pids()
	if err != nil {
		return nil, err
	}
	var threads []int
	for _, pid := range pids {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			tid, _ := strconv.Atoi(entry.Name())
			threads = append(threads, tid)
		}
	}
	return threads, nil
}

func ptrace(request, tid int, address, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), address, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

var errEnded = errors.New("it has ended")

func awaitStop(tid int) (unix.WaitStatus, error) {
	return awaitStopUntil(tid, time.Now().Add(stopPatience))
}

// awaitStopUntil polls, because a leader that is killed is not reported until its other
// threads have been reaped.
func awaitStopUntil(tid int, deadline time.Time) (status unix.WaitStatus, err error) {
	for {
		if stopped, err := unix.Wait4(tid, &status, unix.WALL|unix.WNOHANG, nil); err != nil {
			return status, err
		} else if stopped == tid && status.Stopped() {
			return status, nil
		} else if stopped == tid {
			return status, fmt.Errorf("thread %d: %w", tid, errEnded)
		} else if time.Now().After(deadline) {
			return status, fmt.Errorf("thread %d did not stop in time", tid)
		}
		_ = unix.Nanosleep(new(unix.NsecToTimespec(pollInterval.Nanoseconds())), nil)
	}
}
