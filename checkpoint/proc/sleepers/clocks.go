package sleepers

import (
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/throttle"
)

// record is what the scheduler has noted of a thread, or zero.
type record struct {
	// lastRan is by the scheduler's clock of the thread's CPU. It is zero if the thread was given to another CPU as it
	// fell asleep, which happens on busy nodes since Linux 6.12.
	lastRan time.Duration
	// lastWeighed is when its load was last reckoned, by a clock that also stands still while the cgroup is throttled.
	lastWeighed time.Duration
	// migrations counts its changes of CPU.
	sleeps, migrations uint64
}

func recordOf(tid int) record {
	text, _ := proc.Read(tid, "sched")
	return parseRecord(text)
}

func parseRecord(text string) (r record) {
	field := func(name string) string {
		_, rest, _ := strings.Cut(text, "\n"+name)
		_, rest, _ = strings.Cut(rest, ":")
		value, _, _ := strings.Cut(rest, "\n")
		return strings.TrimSpace(value)
	}
	r.lastRan, _ = time.ParseDuration(field("se.exec_start") + "ms")
	r.lastWeighed, _ = time.ParseDuration(field("se.avg.last_update_time") + "ns")
	r.sleeps, _ = strconv.ParseUint(field("nr_voluntary_switches"), 10, 64)
	r.migrations, _ = strconv.ParseUint(field("se.nr_migrations"), 10, 64)
	return r
}

// schedulerClocks holds when each CPU's clock showed 0. They differ, since they skip interrupts and stolen time.
type schedulerClocks map[int]epoch

type epoch struct {
	at, measured time.Time
	// loadLag is how far the clock of lastWeighed was behind, having lost time while the CPU was slow and never idle.
	loadLag time.Duration
}

// loadStretch is more than a slow CPU holds that clock back before it catches up or counts the time as lost.
const loadStretch = time.Second

// timeOf returns a time no earlier than the thread's last run, or zero if it cannot tell.
func (s schedulerClocks) timeOf(tid int, r record) time.Time {
	stat, err := proc.StatOfThread(tid)
	if err != nil {
		return time.Time{}
	}
	cpu := stat.Processor
	// What the CPU has skipped between the measurement and the thread's last run would end its wait early.
	if e := s[cpu]; e.measured.IsZero() || !e.at.IsZero() && (r.lastRan == 0 || e.at.Add(r.lastRan).After(e.measured)) {
		s[cpu] = epochOf(cpu)
	}
	e := s[cpu]
	if e.at.IsZero() {
		return time.Time{}
	}
	if r.lastRan != 0 {
		return e.at.Add(r.lastRan)
	}
	if r.lastWeighed == 0 {
		return time.Time{}
	}
	return e.at.Add(r.lastWeighed + e.loadLag + throttle.Suffered(tid) + loadStretch)
}

// epochOf visits the CPU.
func epochOf(cpu int) epoch {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var own, there unix.CPUSet
	there.Set(cpu)
	if unix.SchedGetaffinity(0, &own) != nil || unix.SchedSetaffinity(0, &there) != nil {
		return epoch{measured: time.Now()}
	}
	defer func() { _ = unix.SchedSetaffinity(0, &own) }()
	// Asking for the thread's CPU time brings its record up to date.
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, new(unix.Timespec))
	r, now := recordOf(unix.Gettid()), time.Now()
	if r.lastRan == 0 {
		return epoch{measured: time.Now()}
	}
	// A tick may have come since, so this errs towards a later start.
	return epoch{at: now.Add(-r.lastRan), measured: now, loadLag: max(r.lastRan-r.lastWeighed, 0)}
}
