package tracee

import (
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/sleepers"
)

// Reaping must be held by a process that calls MendWaits whenever it waits for a child of that, or for any child. The wait would report a stop.
var Reaping sync.Mutex

// MendWaits lets the threads of a process that SIGSTOP has stopped go on with their waits once it is continued.
// It waits for no child, and so takes no exit from a parent.
func MendWaits(pid int, asleep sleepers.Sleepers) {
	threads, _ := proc.Threads(pid)
	interrupted := map[int]sleepers.Sleeper{}
	for _, tid := range threads {
		if sleeper, mayFail := asleep.Interrupted(tid); mayFail {
			if stat, _ := proc.StatOfThread(tid); stat.State == "T" {
				interrupted[tid] = sleeper
			}
		}
	}
	if len(interrupted) == 0 {
		return
	}
	Reaping.Lock()
	defer Reaping.Unlock()
	_ = proc.OnSpareThread(func() error {
		for tid, sleeper := range interrupted {
			// One that has another tracer is marked by that.
			if newHalted(0).seize(tid) == nil {
				signal := awaitTrap(tid)
				sleeper.Mark()
				_ = ptrace(unix.PTRACE_DETACH, tid, 0, uintptr(signal)) // It has been killed.
			}
		}
		return nil
	})
}

// awaitTrap returns at once unless somebody has continued the thread meanwhile. It returns the signal that the thread has then taken, if any.
func awaitTrap(tid int) unix.Signal {
	var info unix.Siginfo
	trapped := func() bool {
		_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETSIGINFO, uintptr(tid), 0, uintptr(unsafe.Pointer(&info)), 0, 0)
		return errno == 0
	}
	for deadline := time.Now().Add(stopPatience); !trapped(); time.Sleep(vforkGlance) {
		if stat, err := proc.StatOfThread(tid); err != nil || stat.Exiting() || time.Now().After(deadline) {
			return 0
		}
	}
	if info.Code>>8 == unix.PTRACE_EVENT_STOP {
		return 0
	}
	return unix.Signal(info.Signo)
}
