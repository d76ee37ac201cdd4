package facade

import (
	"fmt"
	"strings"
	"time"

	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/proc"
)

// clock relates a container's start times to the node's.
type clock struct {
	space hook.Space
	// aheadBy is in ticks, rounded down.
	aheadBy int64
	// restoredAt is by the node's boot-time clock, or 0 if the container has no facade.
	restoredAt time.Duration
}

func readClock(pid int) (c clock, err error) {
	if c.space, err = hook.SpaceOf(pid); err != nil {
		return c, err
	}
	offsets, _ := proc.Read(pid, "timens_offsets") // Not every kernel has them.
	_, boottime, _ := strings.Cut(offsets, "boottime")
	var seconds, nanoseconds int64
	_, _ = fmt.Sscan(boottime, &seconds, &nanoseconds)
	c.aheadBy = seconds*int64(time.Second/hook.Tick) + nanoseconds/int64(hook.Tick)
	return c, nil
}

func (s *Survey) clockOf(pid int) (clock, error) {
	c, err := readClock(pid)
	c.restoredAt = s.table.RestoredAt(c.space)
	return c, err
}

// wasRestored tells a task that the table describes from a later one with its ID.
func (c clock) wasRestored(stat proc.Stat) bool {
	return time.Duration(stat.Starttime)*hook.Tick <= c.restoredAt
}

// usedUpTo rounds up, so that no clock goes back.
func usedUpTo(userTicks, systemTicks int) hook.Usage {
	return hook.Usage{User: time.Duration(userTicks+1) * hook.Tick, System: time.Duration(systemTicks+1) * hook.Tick}
}

func (s *Survey) noteTimes(p process, c clock) error {
	own := hook.Process{Own: usedUpTo(p.UTime, p.STime)}
	if p.CMinFlt > 0 { // It has had a child.
		own.Children = usedUpTo(p.CUTime, p.CSTime)
	}
	if past := s.table.Process(c.space, p.innerPid); c.wasRestored(p.Stat) {
		own = hook.Process{Own: own.Own.Plus(past.Own), Children: own.Children.Plus(past.Children)}
	}
	s.notes.Processes[p.innerPid] = own

	threads, err := proc.Threads(p.PID)
	for _, thread := range threads {
		stat, innerID, err := describe(thread, proc.StatOfThread)
		if proc.Gone(err) {
			continue
		} else if err != nil {
			return err
		}
		own := hook.Thread{Usage: usedUpTo(stat.UTime, stat.STime), Started: uint64(int64(stat.Starttime) + c.aheadBy)}
		if past, known := s.table.Thread(c.space, innerID); known && c.wasRestored(stat) {
			own = hook.Thread{Usage: own.Plus(past.Usage), Started: past.Started}
		}
		s.notes.Threads[innerID] = own
	}
	return err
}

// addTimes takes the clock of the restored, frozen container.
func (n *notes) addTimes(entries *hook.Entries, c clock) {
	entries.AddContainer(c.space, proc.Uptime(), c.aheadBy)
	for id, thread := range n.Threads {
		entries.AddThread(c.space, id, thread)
	}
	for id, process := range n.Processes {
		entries.AddProcess(c.space, id, process)
	}
}
