package preflight

import (
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// inspectState finds the states of a process in which CRIU cannot seize it.
func (c *container) inspectState(p process) {
	switch {
	case p.stat.State == "Z" && p.stat.NumThreads > 1:
		c.addPassing(errclass.UnsupportedProcess, "the first thread of %s has ended before the others", p.title)
	case checkpoint.InParentsMemory(p.stat):
		c.addPassing(errclass.UnsupportedProcess, "%s runs in its parent's memory, as after vfork", p.title)
	}
}

// inspectParent finds a process that the sandbox has adopted. CRIU dumps only the first process's descendants.
func (c *container) inspectParent(p process) error {
	if c.sharesPids && p.PID != c.initPid && p.stat.State != "Z" && c.isStranger(p.stat.PPID) {
		c.addPassing(errclass.UnsupportedProcess, "%s has lost its parent, and under shareProcessNamespace only the descendants of a container's first process move", p.title)
	}
	return nil
}

// isStranger reports whether a process runs, and outside the container.
func (c *container) isStranger(pid int) bool {
	cgroups, err := proc.Read(pid, "cgroup")
	stat, statErr := proc.StatOf(pid)
	// One that is ending shows no cgroup of its own.
	return err == nil && statErr == nil && !strings.Contains(cgroups, c.id) && !stat.Exiting()
}

// inspectSessions finds a process that cannot be forked into its session again. CRIU
// manages that for the orphans of process 1, but not for another reaper's.
func (c *container) inspectSessions() {
	for _, pid := range slices.Sorted(maps.Keys(c.processes)) {
		p := c.processes[pid]
		ancestor, known := c.processes[p.stat.PPID]
		if !known || ancestor.PID == c.initPid && !c.sharesPids || p.stat.Session == pid || p.stat.Session == ancestor.stat.Session {
			continue
		}
		for range c.processes {
			if next, known := c.processes[ancestor.stat.PPID]; known && ancestor.PID != p.stat.Session {
				ancestor = next
			}
		}
		if ancestor.PID != p.stat.Session {
			c.addPassing(errclass.UnsupportedProcess, "%s was adopted by a process of another session", p.title)
		}
	}
}

// inspectTerminal requires what CRIU needs in order to hand the shim a new terminal.
func (c *container) inspectTerminal() {
	first, running := c.processes[c.initPid]
	if running && c.spec.Process.Terminal && !holdsOwnTerminal(first) {
		c.Add(errclass.Terminal, "%s does not hold the container's terminal as its own", first.title)
	}
	for _, p := range c.terminalAliases {
		leader, known := c.processes[p.stat.Session]
		switch {
		case !known || p.stat.TTY == 0 || !holdsOwnTerminal(leader):
			c.Add(errclass.Terminal, "%s has /dev/tty open, and its session's leader does not hold that terminal", p.title)
		case c.stock && (p.PID != leader.PID || p.stat.TPGID != leader.PID):
			c.addPassing(errclass.NeedsDroverRuntime, "%s has /dev/tty open, and is not a session's leader in the foreground", p.title)
		}
	}
}

func holdsOwnTerminal(p process) bool {
	fds, _ := proc.Fds(p.PID)
	return p.stat.TTY != 0 && slices.ContainsFunc(fds, func(fd int) bool {
		var stat unix.Stat_t
		return unix.Stat(proc.Link(p.PID, fd), &stat) == nil && stat.Rdev == uint64(p.stat.TTY)
	})
}
