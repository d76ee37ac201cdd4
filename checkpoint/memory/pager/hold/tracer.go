package hold

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/sleepers"
)

const pollInterval = 100 * time.Microsecond

// thread is one that is traced, and has been asked to stop.
type thread struct {
	pid     int
	sleeper sleepers.Sleeper
	// wanted is whether a hold is under way that includes it.
	wanted bool
	// stop is nil until it has stopped.
	stop *unix.WaitStatus
	// call is the system call in which it was last seen asleep.
	call sleepingCall
	// mayFail is whether it was held while forks failed, and forking whether one of its own then did.
	mayFail, forking bool
}

type sleepingCall struct {
	number        int64
	firstArgument uint64
}

// tracer owns the thread of this process that traces. A traced thread stops when it leaves the kernel,
// which may be long after its hold has ended, so each is let go in the background.
type tracer struct {
	work    chan func()
	threads map[int]*thread
	asleep  sleepers.Sleepers
	// putOff holds the processes whose threads stay stopped after a failed fork.
	putOff map[int]bool
}

func startTracer() *tracer {
	t := &tracer{work: make(chan func()), threads: map[int]*thread{}, putOff: map[int]bool{}, asleep: sleepers.Find(nil)}
	go func() {
		runtime.LockOSThread()
		for {
			var again <-chan time.Time
			if len(t.threads) > 0 {
				again = time.After(pollInterval)
			}
			select {
			case do := <-t.work:
				do()
			case <-again:
				t.attend()
			}
		}
	}()
	return t
}

func (t *tracer) do(work func()) {
	done := make(chan struct{})
	t.work <- func() { defer close(done); work() }
	<-done
}

// seize reports whether any thread was new. One that has ended, or that a debugger has, is left alone.
func (t *tracer) seize(pid int, tids []int) (found bool) {
	t.do(func() {
		for _, tid := range tids {
			if t.threads[tid] == nil && trace(tid) == nil {
				t.threads[tid], found = &thread{pid: pid, sleeper: t.asleep.Approach(tid)}, true
				_ = unix.PtraceInterrupt(tid)
			}
			if known := t.threads[tid]; known != nil {
				known.wanted = true
			}
		}
	})
	return found
}

// trace waits for the shim, which holds a thread for a moment in tracee.MendWaits.
func trace(tid int) error {
	for {
		if err := unix.PtraceSeize(tid); !errors.Is(err, unix.EPERM) {
			return err
		}
		if status, _ := proc.StatusOf(tid); status.Tracer() != os.Getppid() {
			return unix.PtraceSeize(tid) // It may just have let go.
		}
		time.Sleep(pollInterval)
	}
}

// noteCalls reports whether every thread has stopped or sleeps.
func (t *tracer) noteCalls() (still bool) {
	t.do(func() {
		t.attend()
		still = true
		for tid, own := range t.threads {
			if own.stop != nil {
				continue
			}
			if text, _ := proc.Read(tid, "syscall"); strings.HasPrefix(text, "running") {
				still = false
			} else {
				_, _ = fmt.Sscan(text, &own.call.number, &own.call.firstArgument)
			}
		}
	})
	return still
}

func (t *tracer) expectFailures(pid int) {
	t.do(func() {
		t.putOff[pid] = true
		for _, own := range t.threads {
			own.mayFail = own.stop == nil
		}
	})
}

func (t *tracer) release() {
	t.do(func() {
		for _, own := range t.threads {
			own.wanted = false
		}
		t.attend()
	})
}

func (t *tracer) resumeForks(pid int) {
	t.do(func() {
		delete(t.putOff, pid)
		t.attend()
	})
}

// drain returns when no thread is traced, or after patience.
func (t *tracer) drain(patience time.Duration) {
	for deadline, traced := time.Now().Add(patience), true; traced && time.Now().Before(deadline); time.Sleep(pollInterval) {
		t.do(func() {
			t.attend()
			traced = len(t.threads) > 0
		})
	}
}

// attend takes note of the threads that have stopped or ended, and lets go of those that are not wanted.
func (t *tracer) attend() {
	for {
		var status unix.WaitStatus
		tid, _ := unix.Wait4(-1, &status, unix.WALL|unix.WNOHANG, nil)
		if tid <= 0 {
			break
		}
		own := t.threads[tid]
		if !status.Stopped() {
			delete(t.threads, tid)
			continue
		} else if own == nil {
			own = &thread{sleeper: t.asleep.Approach(tid)} // It has called exec, and got its leader's ID.
			t.threads[tid] = own
		}
		own.stop = &status
		if own.forking = own.mayFail && restartFailedClone(tid, own.call); !own.forking {
			own.sleeper.Mark()
		}
	}
	for tid, own := range t.threads {
		if own.stop == nil || own.wanted || own.forking && t.putOff[own.pid] {
			continue
		}
		var intercepted unix.Signal
		if *own.stop>>16 != unix.PTRACE_EVENT_STOP {
			intercepted = own.stop.StopSignal()
		}
		// If that fails it was killed, and is reaped above.
		if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(tid), 0, uintptr(intercepted), 0, 0); errno == 0 {
			delete(t.threads, tid)
		} else {
			own.stop = nil
		}
	}
}
