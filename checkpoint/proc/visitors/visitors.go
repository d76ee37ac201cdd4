// Package visitors tells a container's own processes from those that an exec has put there, and ends the latter.
package visitors

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

const (
	// hangUpTime is what a shell is given to save its history.
	hangUpTime   = time.Second
	pollInterval = 20 * time.Millisecond
	tick         = 10 * time.Millisecond
)

// Session is an exec's process, and its descendants.
type Session struct {
	Pids []int
	Age  time.Duration
}

// Split takes the processes in a container's cgroup, and the first of them.
func Split(pids []int, first int) (own []int, sessions []Session) {
	if len(pids) < 2 {
		return pids, nil
	}
	stats, children := map[int]proc.Stat{}, map[int][]int{}
	for _, pid := range pids {
		if stat, err := proc.StatOf(pid); err == nil {
			stats[pid], children[stat.PPID] = stat, append(children[stat.PPID], pid)
		}
	}
	visiting := map[int]bool{}
	for _, pid := range pids {
		stat, known := stats[pid]
		if _, inside := stats[stat.PPID]; !known || inside || pid == first || !outside(stat.PPID, first) {
			continue
		}
		session := Session{Pids: []int{pid}, Age: proc.Uptime() - time.Duration(stat.Starttime)*tick}
		for i := 0; i < len(session.Pids); i++ {
			visiting[session.Pids[i]] = true
			session.Pids = append(session.Pids, children[session.Pids[i]]...)
		}
		sessions = append(sessions, session)
	}
	return slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return visiting[pid] }), sessions
}

// outside is false for a parent that has just ended.
func outside(parent, first int) bool {
	theirs, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", parent))
	ours, ownErr := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", first))
	return err == nil && ownErr == nil && theirs != ours
}

// EndAt lets the session run until it has that age. Then it hangs up on its processes, and kills those that stay.
// It returns when they have ended, and reports whether that took a signal.
func (s Session) EndAt(ctx context.Context, age time.Duration) (signalled bool, err error) {
	var left []unix.PollFd
	for _, pid := range s.Pids {
		if fd, err := unix.PidfdOpen(pid, 0); err == nil {
			defer func() { _ = unix.Close(fd) }()
			left = append(left, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
		}
	}
	signal := func(signal unix.Signal) {
		for _, process := range left { // A shell comes first, or it would go on to its next command.
			_ = unix.PidfdSendSignal(int(process.Fd), signal, nil, 0) // It may have ended.
		}
	}
	for hangUp := time.Now().Add(max(age-s.Age, 0)); len(left) > 0 && ctx.Err() == nil; {
		if overdue := time.Since(hangUp); overdue > hangUpTime {
			signal(unix.SIGKILL)
		} else if overdue >= 0 && !signalled {
			signalled = true
			signal(unix.SIGHUP)
		}
		_, _ = unix.Poll(left, int(pollInterval.Milliseconds()))
		left = slices.DeleteFunc(left, func(process unix.PollFd) bool { return process.Revents != 0 })
	}
	return signalled, ctx.Err()
}
