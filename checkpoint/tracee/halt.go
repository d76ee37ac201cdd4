package tracee

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/sleepers"
)

// haltPatience is short, because the threads that have stopped wait for the others.
const haltPatience = 50 * time.Millisecond

// Halted is a running process whose threads are all stopped for a moment.
type Halted struct {
	// stops holds why each thread has stopped.
	stops map[int]unix.WaitStatus
}

// Halt calls use while no thread of a running process runs. The process runs on afterwards, whatever
// the outcome, and also if this one dies outside Halted.Borrow.
func Halt(pid int, use func(Halted) error) error {
	return onOwnThread(func() error {
		h := Halted{stops: map[int]unix.WaitStatus{}}
		defer h.release()
		if err := h.stopAll(pid); err != nil {
			return err
		}
		return use(h)
	})
}

// stopAll looks again until it finds no new thread.
func (h Halted) stopAll(pid int) error {
	seen, deadline := map[int]bool{}, time.Now().Add(haltPatience)
	for {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		var asked []int
		for _, entry := range entries {
			tid, _ := strconv.Atoi(entry.Name())
			if seen[tid] {
				continue
			}
			seen[tid] = true
			if failure := errors.Join(ptrace(unix.PTRACE_SEIZE, tid, 0, unix.PTRACE_O_TRACESYSGOOD), unix.PtraceInterrupt(tid)); failure == nil {
				asked = append(asked, tid)
			} else if !errors.Is(failure, unix.ESRCH) {
				err = fmt.Errorf("stop thread %d: %w", tid, failure)
			}
		}
		for _, tid := range asked {
			if status, failure := awaitStopUntil(tid, deadline); failure == nil {
				h.stops[tid] = status
				sleepers.Mark(sleepers.Thread(tid))
			} else if !errors.Is(failure, errEnded) {
				err = failure
			}
		}
		if err != nil || len(asked) == 0 {
			return err
		}
	}
}

// release leaves a thread that never stopped to the end of the tracing thread.
func (h Halted) release() {
	for tid, status := range h.stops {
		var intercepted unix.Signal
		if status>>16 != unix.PTRACE_EVENT_STOP {
			intercepted = status.StopSignal()
		}
		_ = ptrace(unix.PTRACE_DETACH, tid, 0, uintptr(intercepted))
	}
}

// Borrow is like the function of that name, for any one thread. The calls pass the process's seccomp filter.
// If this process dies meanwhile, the other is killed, since the thread's registers are lost.
func (h Halted) Borrow(use func(Call) error) error {
	for tid, status := range h.stops {
		// The others have a signal to handle, or were stopped by one.
		if status>>16 != unix.PTRACE_EVENT_STOP || status.StopSignal() != unix.SIGTRAP || mayBeInSequence(tid) {
			continue
		}
		if err := unix.PtraceSetOptions(tid, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_SUSPEND_SECCOMP|unix.PTRACE_O_EXITKILL); err != nil {
			return fmt.Errorf("suspend the seccomp filter of thread %d: %w", tid, err)
		}
		return errors.Join(Borrow(tid, use), unix.PtraceSetOptions(tid, unix.PTRACE_O_TRACESYSGOOD))
	}
	return errors.New("no thread is in a state to be borrowed")
}

// mayBeInSequence reports whether a thread could be inside a restartable sequence, which the kernel
// would forget to restart after running the thread elsewhere.
func mayBeInSequence(tid int) bool {
	if call, err := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", tid)); err == nil && !strings.HasPrefix(string(call), "-1") {
		return false // A sequence makes no system call.
	}
	var config struct { // struct ptrace_rseq_configuration
		area uint64
		_    [4]uint32
	}
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_RSEQ_CONFIGURATION, uintptr(tid), unsafe.Sizeof(config), uintptr(unsafe.Pointer(&config)), 0, 0); errno != 0 {
		return true
	} else if config.area == 0 {
		return false
	}
	const sequenceOffset = 8 // of rseq_cs in struct rseq
	var sequence [8]byte
	_, err := unix.PtracePeekData(tid, uintptr(config.area+sequenceOffset), sequence[:])
	return err != nil || sequence != [8]byte{}
}
