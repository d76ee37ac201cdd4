package preflight

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

var (
	threadTimer  = regexp.MustCompile(`\nnotify: \w+/tid\.(\d+)`)
	brokenLease  = regexp.MustCompile(`\nlock:.* LEASE +BREAKING`)
	threadFolder = regexp.MustCompile(`^/proc/\d+/task/\d+`)
)

// inspectUndumpable finds what a dump or a restore is known to fail on.
func (c *container) inspectUndumpable(of checkpoint.Container) {
	for _, p := range c.processes {
		c.inspectTraps(p)
		c.inspectTimers(p)
		if folder, _ := os.Readlink(p.path("cwd")); threadFolder.MatchString(folder) {
			c.addPassing(errclass.UnsupportedFile, "%s works in %q, a thread's folder", p.title, folder)
		}
		tables, _ := proc.TablesOf([]int{p.PID}) // Its descriptors have been inspected.
		for _, file := range tables[p.PID] {
			d := descriptor{p, file.Fd}
			if name := file.Name; name == proc.EpollName {
				c.inspectEpoll(d, tables[p.PID])
			} else if strings.HasPrefix(name, "/dev/") {
				c.inspectNodeDevice(d, name)
			} else if strings.HasPrefix(name, "/") {
				c.inspectLease(d, name)
			}
		}
	}
	cgroup, err := of.Cgroup()
	if err != nil {
		return
	}
	for _, obstacle := range carry.Obstacles(cgroup) {
		if p, known := c.processes[obstacle.Pid]; known {
			c.addPassing(obstacle.Class, "%s %s", p.title, obstacle.Text)
		}
	}
}

// inspectTraps finds the signal that CRIU needs for itself, and one that traps the process which a restore traces first.
func (c *container) inspectTraps(p process) {
	threads, _ := proc.Threads(p.PID)
	for _, tid := range threads {
		status, _ := proc.StatusOf(tid)
		for _, set := range []string{"SigPnd", "ShdPnd"} {
			for _, signal := range []unix.Signal{unix.SIGTRAP, unix.SIGCONT} {
				if status.HasSignal(set, signal) && (signal == unix.SIGTRAP || p.PID == c.initPid && !c.mayBeTheFacades(set)) {
					c.addPassing(errclass.UnsupportedProcess, "%s has a pending %s", p.title, unix.SignalName(signal))
				}
			}
		}
	}
}

// mayBeTheFacades takes the set in which a SIGCONT is pending. See fixups.CheckContinue.
func (c *container) mayBeTheFacades(set string) bool { return set == "ShdPnd" && c.moved }

func (c *container) inspectTimers(p process) {
	timers, _ := os.ReadFile(p.path("timers"))
	for _, timer := range threadTimer.FindAllSubmatch(timers, -1) {
		if _, err := os.Stat(p.path("task/%s", timer[1])); proc.Gone(err) && !isEnding(p.PID) {
			c.addPassing(errclass.UnsupportedProcess, "%s has a POSIX timer for a thread that has ended", p.title)
		}
	}
}

// inspectEpoll finds a watched file that the set's first holder has closed, and another process keeps open.
// CRIU looks for it in that holder alone.
func (c *container) inspectEpoll(d descriptor, all []proc.OpenFile) {
	if proc.SameDescription(d.PID, d.fd, d.stat.PPID, d.fd) {
		return
	}
	watches, _ := proc.Watches(d.PID, d.fd) // It may have been closed.
	for _, watch := range watches {
		// A file that is no longer watched is no obstacle either.
		settles := func(file proc.OpenFile) bool {
			same, err := watch.Compare(file.Fd)
			return same || err != nil && !errors.Is(err, unix.EBADF)
		}
		if !watch.IsIn(all) && !slices.ContainsFunc(all, settles) && !settles(proc.OpenFile{Fd: watch.Fd}) {
			c.addPassing(errclass.UnsupportedFile, "%s has closed descriptor %d, which its epoll set still watches for another process", d.title, watch.Fd)
			return
		}
	}
}

// inspectNodeDevice finds what a job that an exec has left behind inherits: a device that the runtime opened on the node.
func (c *container) inspectNodeDevice(d descriptor, name string) {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, d.link(), 0, unix.STATX_TYPE|unix.STATX_MNT_ID, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR &&
		!c.hasMount(stat.Mnt_id) {
		c.Add(errclass.UnsupportedFile, "%s holds the node's own %q as descriptor %d, as a job does that an exec has left behind", d.title, name, d.fd)
	}
}

// inspectLease finds one whose holder has been told to give it up. A restore would tell it again.
func (c *container) inspectLease(d descriptor, name string) {
	if brokenLease.MatchString(d.info()) {
		c.addPassing(errclass.UnsupportedFile, "%s has a lease on %q that is being broken", d.title, name)
	}
}
