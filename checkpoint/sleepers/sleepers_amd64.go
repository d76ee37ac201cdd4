package sleepers

import (
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// The kernel's own results for an interrupted call.
const (
	restartUnlessHandled = -514 // ERESTARTNOHAND
	restartFromBlock     = -516 // ERESTART_RESTARTBLOCK
)

// longestRepeatedPoll is in milliseconds. A repeated poll waits its whole timeout again, which for a longer
// one would be worse than EINTR. A negative timeout is no limit.
const longestRepeatedPoll = 5000

// Find lists the threads of these processes that sleep at this moment.
func Find(pids []int) []Thread {
	var found []Thread
	for _, pid := range pids {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		for _, thread := range threads {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/syscall", pid, thread.Name()))
			var call unix.PtraceRegs
			_, err := fmt.Sscan(string(text), &call.Orig_rax, &call.Rdi, &call.Rsi, &call.Rdx, &call.R10)
			if tid, _ := strconv.Atoi(thread.Name()); err == nil && repeatable(&call) {
				found = append(found, Thread(tid))
			}
		}
	}
	return found
}

func repeatable(call *unix.PtraceRegs) bool {
	return call.Orig_rax == unix.SYS_NANOSLEEP && call.Rdi == call.Rsi ||
		call.Orig_rax == unix.SYS_CLOCK_NANOSLEEP && call.Rdx == call.R10 ||
		call.Orig_rax == unix.SYS_POLL && int32(call.Rdx) <= longestRepeatedPoll
}

// Freeze stops and marks those of the threads that still sleep, and calls freeze,
// which must freeze them, before it lets go. If this process dies meanwhile, they
// sleep on.
func Freeze(threads []Thread, freeze func() error) error {
	runtime.LockOSThread() // A tracer is a thread.
	defer runtime.UnlockOSThread()
	for _, thread := range threads {
		if unix.PtraceSeize(int(thread)) != nil {
			continue // It has ended.
		}
		defer detach(thread, mark(int(thread)))
	}
	return freeze()
}

// mark returns a signal that it intercepted, or 0.
func mark(tid int) unix.Signal {
	var status unix.WaitStatus
	_ = unix.PtraceInterrupt(tid)
	for {
		if _, err := unix.Wait4(tid, &status, unix.WALL, nil); err != unix.EINTR {
			break
		}
	}
	Mark(Thread(tid))
	if status.Stopped() && status>>16 != unix.PTRACE_EVENT_STOP {
		return status.StopSignal()
	}
	return 0
}

// Mark marks a thread that the caller has stopped with ptrace, if it slept. Otherwise it would go on
// in restart_syscall, where Find cannot tell what it waits for.
func Mark(thread Thread) {
	var call unix.PtraceRegs
	if unix.PtraceGetRegs(int(thread), &call) == nil && int64(call.Rax) == restartFromBlock && repeatable(&call) {
		result := int64(restartUnlessHandled)
		call.Rax = uint64(result)
		_ = unix.PtraceSetRegs(int(thread), &call)
	}
}

func detach(thread Thread, pending unix.Signal) {
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(thread), 0, uintptr(pending), 0, 0)
	if errno == unix.ESRCH {
		// It was killed. Its parent learns of that only after its tracer.
		_, _ = unix.Wait4(int(thread), nil, unix.WALL|unix.WNOHANG, nil)
	}
}
