package tracee

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/sleepers"
)

const (
	// haltPatience is short, because the threads that have stopped wait for the others.
	haltPatience = 50 * time.Millisecond
	// pausePatience is as long as a freezer waits.
	pausePatience = 5 * time.Second
	// vforkGlance is how often a thread that does not stop is looked at.
	vforkGlance = time.Millisecond
)

// Halted is a set of processes whose threads are stopped for a moment.
type Halted struct {
	// stops holds why each thread has stopped.
	stops map[int]unix.WaitStatus
	// threads holds those of stops, by process.
	threads map[int][]int
	// late holds the threads that have been asked to stop, and had not in time.
	late map[int]request
	// stranded holds those that Sleeper.Mark has called so, and those that another tracer has had.
	stranded map[int]bool
	options  int
}

// request is a thread that has been asked to stop.
type request struct {
	pid, tid int
	sleeper  sleepers.Sleeper
}

func newHalted(options int) Halted {
	return Halted{stops: map[int]unix.WaitStatus{}, threads: map[int][]int{}, late: map[int]request{}, stranded: map[int]bool{}, options: options | unix.PTRACE_O_TRACESYSGOOD}
}

// Halt calls use while no thread of a running process runs. The process runs on afterwards, whatever
// the outcome, and also if this one dies outside Halted.Borrow. No call that it waits in fails for it.
func Halt(pid int, use func(Halted) error) error {
	asleep := sleepers.Find([]int{pid})
	return proc.OnSpareThread(func() error {
		h := newHalted(0)
		defer h.releaseLate()
		defer h.release()
		if err := h.stopAll(func() []int { return []int{pid} }, asleep, haltPatience); err != nil {
			return err
		}
		return use(h)
	})
}

// HaltAll is Halt for the processes that list returns, and for use that freezes them. It leaves out
// the threads that it cannot stop, such as one that waits for the child of its vfork.
func HaltAll(list func() []int, asleep sleepers.Sleepers, use func(Halted) error) error {
	return proc.OnSpareThread(func() error {
		h := newHalted(0)
		defer h.release()
		_ = h.stopAll(list, asleep, pausePatience)
		return use(h)
	})
}

// stopAll looks again until it finds no new thread.
func (h Halted) stopAll(list func() []int, asleep sleepers.Sleepers, patience time.Duration) (err error) {
	seen, deadline := map[int]bool{}, time.Now().Add(patience)
	for {
		var asked []request
		for _, pid := range list() {
			threads, failure := proc.Threads(pid)
			err = errors.Join(err, failure)
			for _, tid := range threads {
				if seen[tid] {
					continue
				}
				seen[tid] = true
				sleeper := asleep.Approach(tid)
				if failure := h.seize(tid); failure == nil {
					asked = append(asked, request{pid, tid, sleeper})
				} else if !errors.Is(failure, unix.ESRCH) {
					if err = failure; !isZombie(tid) {
						h.stranded[tid] = true
					}
				}
			}
		}
		for _, r := range asked {
			if failure := h.collect(r.pid, r.tid, deadline); failure == nil {
				h.mark(r)
			} else if !errors.Is(failure, errEnded) {
				err, h.late[r.tid] = failure, r
			}
		}
		if len(asked) == 0 || time.Now().After(deadline) && err != nil {
			return err
		}
	}
}

// mark also sees to a thread that a signal had stopped, since MendWaits cannot reach it now.
func (h Halted) mark(r request) {
	if !h.IsStopped(r.tid) {
		h.markWith(r.tid, r.sleeper)
	} else if sleeper, mayFail := sleepers.Find(nil).Interrupted(r.tid); mayFail {
		sleeper.Mark()
	}
}

func (h Halted) markWith(tid int, sleeper sleepers.Sleeper) {
	if sleeper.Mark() {
		h.stranded[tid] = true
	}
}

// HasStranded reports whether a dump would make a wait fail. It is unlikely to in another halt.
func (h Halted) HasStranded() bool { return len(h.stranded) > 0 }

// Refresh learns which of the stopped processes have been continued since they were halted.
func (h Halted) Refresh() error {
	for tid := range h.stops {
		if !h.IsStopped(tid) {
			continue
		}
		// It stops again at once, and says why.
		if err := errors.Join(unix.PtraceInterrupt(tid), unix.PtraceCont(tid, 0)); err != nil {
			return fmt.Errorf("thread %d: %w", tid, err)
		}
		var err error
		if h.stops[tid], err = awaitStop(tid); err != nil {
			return err
		} else if !h.IsStopped(tid) {
			h.markWith(tid, sleepers.Find(nil).Approach(tid))
		}
	}
	return nil
}

func (h Halted) seize(tid int) error {
	err := ptrace(unix.PTRACE_SEIZE, tid, 0, uintptr(h.options))
	if err == nil {
		err = unix.PtraceInterrupt(tid)
	}
	if err != nil {
		return fmt.Errorf("stop thread %d: %w", tid, err)
	}
	return nil
}

// collect waits for a thread that was seized. One that has taken a signal gets it, and stops before its handler runs.
func (h Halted) collect(pid, tid int, deadline time.Time) error {
	for {
		status, err := awaitStopUntil(tid, time.Now().Add(vforkGlance))
		switch {
		case errors.Is(err, errLate) && isZombie(tid):
			return fmt.Errorf("thread %d: %w", tid, errEnded)
		case errors.Is(err, errLate) && time.Now().Before(deadline) && !waitsForChild(tid):
		case err != nil:
			return err
		case status>>16 == unix.PTRACE_EVENT_STOP:
			h.stops[tid], h.threads[pid] = status, append(h.threads[pid], tid)
			return nil
		default:
			_, _ = unix.PtraceInterrupt(tid), unix.PtraceCont(tid, int(status.StopSignal())) // The next wait tells of its end.
		}
	}
}

// isZombie finds a leader that has ended, which no wait reports while its process has other threads.
func isZombie(tid int) bool {
	stat, _ := proc.StatOfThread(tid)
	return stat.State == "Z"
}

func waitsForChild(tid int) bool {
	where, _ := proc.Read(tid, "wchan")
	return slices.ContainsFunc([]string{"kernel_clone", "wait_for_vfork_done"}, func(name string) bool { return strings.HasPrefix(where, name) })
}

// release leaves a thread that never stopped to the end of the tracing thread.
func (h Halted) release() {
	for tid := range h.stops {
		_ = unix.PtraceDetach(tid)
	}
}

// releaseLate waits for the threads that had no CPU in time. The request has ended their waits all the same.
func (h Halted) releaseLate() {
	deadline := time.Now().Add(pausePatience)
	for tid, r := range h.late {
		if h.collect(r.pid, tid, deadline) != nil {
			continue
		}
		h.mark(r)
		_ = unix.PtraceDetach(tid)
	}
}

// Has reports whether any thread of the process is halted.
func (h Halted) Has(pid int) bool { return len(h.threads[pid]) > 0 }

// IsStopped reports whether a signal had stopped the thread before.
func (h Halted) IsStopped(tid int) bool {
	status, halted := h.stops[tid]
	return halted && status.StopSignal() != unix.SIGTRAP
}

// StopSignal returns the signal that had stopped a process, or 0.
func (h Halted) StopSignal(pid int) unix.Signal {
	if !h.IsStopped(pid) {
		return 0
	}
	return h.stops[pid].StopSignal()
}

// Borrow is BorrowThread for any one thread of a process that keeps all its registers through a system call.
func (h Halted) Borrow(pid int, use func(*Guest) error) error {
	i := slices.IndexFunc(h.threads[pid], keepsRegisters)
	if i < 0 {
		return errors.New("no thread can make a system call without losing its vector registers")
	}
	return h.BorrowThread(h.threads[pid][i], use)
}

// BorrowThread is like the function Borrow, but the calls pass the process's seccomp filter.
// If this process dies meanwhile, the other is killed, since the thread's registers are lost.
func (h Halted) BorrowThread(tid int, use func(*Guest) error) error {
	if err := unix.PtraceSetOptions(tid, h.options|unix.PTRACE_O_SUSPEND_SECCOMP|unix.PTRACE_O_EXITKILL); err != nil {
		return fmt.Errorf("suspend the seccomp filter of thread %d: %w", tid, err)
	}
	return errors.Join(Borrow(tid, use), unix.PtraceSetOptions(tid, h.options))
}
