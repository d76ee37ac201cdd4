// Package sleepers lets a thread that a move has interrupted go on waiting.
//
// A stop by ptrace or the freezer ends epoll_wait, sigtimedwait, semop and calls on a socket with a
// timeout with EINTR. CRIU does the same to nanosleep, poll and futex, in the restored process and in the
// dumped one. Each of these is instead marked to be made again, for the time that it had left. Where that
// time cannot be told or handed over the wait lasts longer: it never fails, and never ends early.
package sleepers

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// negligible is a timeout so short that it simply starts again.
const negligible = 20 * time.Millisecond

// Sleepers knows since when threads have been waiting. It is not safe for concurrent use.
type Sleepers struct {
	// naps holds waits by the thread's ID on the node.
	naps   map[int]*nap
	clocks schedulerClocks
}

// nap is one wait.
type nap struct {
	// number is that of the call, also if the kernel has since replaced it by restart_syscall.
	number uint64
	// record stays the same for as long as the wait lasts. It is zero for a wait without a timeout to shorten.
	record record
	// since is no earlier than the wait's start, and zero if the kernel does not tell.
	since time.Time
}

// Find looks at running processes, so that little is left to do when they are stopped.
func Find(pids []int) Sleepers {
	s := Sleepers{map[int]*nap{}, schedulerClocks{}}
	for _, pid := range pids {
		threads, _ := proc.Threads(pid)
		for _, tid := range threads {
			s.naps[tid] = s.napOf(tid)
		}
	}
	return s
}

// napOf returns nil for a thread that is in no call that a stop would end, or has not begun to wait in it.
func (s Sleepers) napOf(tid int) *nap {
	if known := s.naps[tid]; known != nil && known.record != (record{}) && known.record == recordOf(tid) {
		return known
	}
	c, waits := currentCall(tid)
	if waits && c.number == unix.SYS_RESTART_SYSCALL {
		c.number = restartedCall(tid, c)
	}
	limit, known := c.limit()
	if !waits || !known {
		return nil
	}
	n := &nap{number: c.number}
	if timeout, there := limit.read(peekRunning, tid, c); !there {
		return nil
	} else if timeout > negligible {
		n.record = recordOf(tid)
		n.since = s.clocks.timeOf(tid, n.record)
	}
	return n
}

// restartedCall tells which call restart_syscall goes on with, as after a SIGCONT.
func restartedCall(tid int, c call) uint64 {
	name, _ := proc.Read(tid, "wchan")
	switch {
	case strings.Contains(name, "futex"):
		return unix.SYS_FUTEX
	case strings.Contains(name, "poll"):
		return sysPoll
	// The kernel names none of its scheduler's functions, which those of a sleep that goes on are, but the one that called them.
	case !slices.ContainsFunc([]string{"nanosleep", "syscall", "sys_call"}, func(part string) bool { return strings.Contains(name, part) }):
		return c.number
	case c.args[0] <= unix.CLOCK_TAI:
		return unix.SYS_CLOCK_NANOSLEEP
	}
	return unix.SYS_NANOSLEEP
}

// Sleeper is a thread that is about to be stopped.
type Sleeper struct {
	tid int
	nap *nap
	// entered is its call, on machines where a stop hides that.
	entered call
	// schedule is its open record, if there is a timeout to shorten. Mark may be called where no file can be opened.
	schedule *os.File
	// waitedEarlier takes the place of that for a thread that was found stopped.
	waitedEarlier time.Duration
}

// waited returns no more than the time for which the thread had been waiting.
func (s Sleeper) waited() time.Duration {
	if s.schedule == nil {
		return s.waitedEarlier
	}
	text, _ := io.ReadAll(s.schedule)
	return s.nap.until(parseRecord(string(text)))
}

// until takes the record of the stopped thread.
func (n nap) until(stopped record) (waited time.Duration) {
	if stopped.sleeps != n.record.sleeps+1 {
		return 0 // It woke just before the stop, and has begun another wait.
	}
	if !n.since.IsZero() {
		waited = time.Since(n.since)
	}
	if n.record.lastRan == 0 && n.record.lastWeighed != 0 && stopped.migrations == n.record.migrations {
		// Both readings are of one clock, so what it lost before the wait does not count.
		waited = max(waited, stopped.lastWeighed-n.record.lastWeighed-loadStretch)
	}
	return max(waited, 0)
}

// Approach must directly precede the stop of any thread, found or not.
func (s Sleepers) Approach(tid int) Sleeper {
	sleeper := Sleeper{tid: tid, nap: s.napOf(tid)}
	if sleeper.nap != nil && sleeper.nap.record != (record{}) {
		sleeper.schedule, _ = os.Open(fmt.Sprintf("/proc/%d/sched", tid)) // Without it the timeout starts again.
	}
	if stopHidesCall {
		sleeper.entered, _ = currentCall(tid)
	}
	return sleeper
}

// Interrupted is Approach for a thread that a signal has stopped. It reports whether that may have made its call fail.
func (s Sleepers) Interrupted(tid int) (_ Sleeper, mayFail bool) {
	c, waits := currentCall(tid)
	if _, known := c.limit(); !waits || !known || stopHidesCall || c.outlastsStops() {
		return Sleeper{}, false
	}
	sleeper := Sleeper{tid: tid}
	if n := s.naps[tid]; n != nil && n.number == c.number && n.record != (record{}) {
		sleeper.waitedEarlier = n.until(recordOf(tid))
	}
	return sleeper, true
}

// Mark makes the thread, which the caller has stopped with ptrace, go on with a call that the stop has ended.
// Where the kernel allows, the handler of a signal still ends it.
//
// A thread is stranded if an earlier stop has hidden which call that is. It goes on here, but a dump would make it fail.
func (s Sleeper) Mark() (stranded bool) {
	defer func() { _ = s.schedule.Close() }()
	var regs unix.PtraceRegs
	if unix.PtraceGetRegs(s.tid, &regs) != nil {
		return false
	}
	c, interrupted := interruptedCall(&regs, s.entered)
	if c.number == unix.SYS_RESTART_SYSCALL && s.nap != nil {
		c.number = s.nap.number
	}
	if limit, known := c.limit(); interrupted && known {
		s.shorten(&c, limit)
		repeat(&regs, c)
		_ = unix.PtraceSetRegs(s.tid, &regs) // It has been killed.
	}
	if interrupted {
		return c.number == unix.SYS_RESTART_SYSCALL
	}
	return isAboutToRestart(s.tid, &regs)
}

// shorten takes the time that has passed off the call's timeout, if the program cannot see how that is done.
func (s Sleeper) shorten(c *call, l limit) {
	whole, _ := l.read(peekStopped, s.tid, *c)
	if whole <= negligible || l.isCountdown(*c) || !isSpare(s.tid, *c, l.argument) {
		return
	}
	if l.hasRemainder(*c) {
		c.args[l.argument] = c.args[l.argument+1]
	} else if waited := s.waited(); waited > 0 {
		// The scheduler's clock may run faster than the one that is set by NTP, and no wait may end early.
		const tolerance = 1000
		l.write(s.tid, c, max(whole-waited+waited/tolerance, time.Millisecond))
	}
}
