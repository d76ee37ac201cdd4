package sleepers

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// record is what the scheduler has noted of a thread, or zero.
type record struct {
	// lastRan is by the scheduler's clock of the thread's CPU.
	lastRan time.Duration
	sleeps  uint64
}

func recordPath(tid int) string { return fmt.Sprintf("/proc/%d/sched", tid) }

func recordOf(tid int) record { return readRecord(recordPath(tid)) }

func readRecord(path string) record {
	text, _ := os.ReadFile(path)
	return parseRecord(text)
}

func parseRecord(text []byte) (r record) {
	field := func(name string) string {
		_, rest, _ := strings.Cut(string(text), "\n"+name)
		_, rest, _ = strings.Cut(rest, ":")
		value, _, _ := strings.Cut(rest, "\n")
		return strings.TrimSpace(value)
	}
	r.lastRan, _ = time.ParseDuration(field("se.exec_start") + "ms")
	r.sleeps, _ = strconv.ParseUint(field("nr_voluntary_switches"), 10, 64)
	return r
}

// schedulerClocks holds when each CPU's clock showed 0. They differ, since they skip interrupts and stolen time.
type schedulerClocks map[int]epoch

type epoch struct{ at, measured time.Time }

// timeOf converts a thread's lastRan. It returns zero if it cannot.
func (s schedulerClocks) timeOf(tid int, ran time.Duration) time.Time {
	stat, err := proc.StatOf(tid)
	if err != nil || ran == 0 {
		return time.Time{}
	}
	cpu := int(stat.Processor)
	// What the CPU has skipped between the measurement and the thread's last run would end its wait early.
	if e := s[cpu]; e.measured.IsZero() || !e.at.IsZero() && e.at.Add(ran).After(e.measured) {
		s[cpu] = epoch{epochOf(cpu), time.Now()}
	}
	if s[cpu].at.IsZero() {
		return time.Time{}
	}
	return s[cpu].at.Add(ran)
}

// epochOf visits the CPU.
func epochOf(cpu int) time.Time {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var own, there unix.CPUSet
	there.Set(cpu)
	if unix.SchedGetaffinity(0, &own) != nil || unix.SchedSetaffinity(0, &there) != nil {
		return time.Time{}
	}
	defer func() { _ = unix.SchedSetaffinity(0, &own) }()
	// Asking for the thread's CPU time brings its record up to date.
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, new(unix.Timespec))
	ran := readRecord("/proc/thread-self/sched").lastRan
	if ran == 0 {
		return time.Time{}
	}
	// A tick may have come since, so this errs towards a later start.
	return time.Now().Add(-ran)
}
