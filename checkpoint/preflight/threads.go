package preflight

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

var carriedPolicies = []uint32{unix.SCHED_NORMAL, unix.SCHED_BATCH, unix.SCHED_IDLE, unix.SCHED_FIFO, unix.SCHED_RR}

// thread is one thread under inspection.
type thread struct {
	of  process
	tid int
	// title names it in a message.
	title  string
	status proc.Status
}

func (t thread) path(name string) string { return t.of.path("task/%d/%s", t.tid, name) }

var ownStatus = sync.OnceValue(func() proc.Status {
	status, _ := proc.StatusOf(os.Getpid())
	return status
})

// seccompHardens reports a kernel that restricts speculation under any filter, as it then does for a restored one.
var seccompHardens = sync.OnceValue(func() bool {
	text, _ := os.ReadFile("/sys/devices/system/cpu/vulnerabilities/spec_store_bypass")
	return strings.Contains(string(text), "seccomp")
})

func (c *container) inspectThreads(p process) error {
	tids, err := proc.Threads(p.PID)
	if err != nil {
		return err
	}
	for _, tid := range tids {
		if err := c.inspectThread(thread{of: p, tid: tid, title: p.title}); err != nil && !proc.Gone(err) {
			return err
		}
	}
	return nil
}

func (c *container) inspectThread(t thread) (err error) {
	if t.status, err = proc.StatusOf(t.tid); err != nil {
		return err
	}
	if t.tid != t.of.PID {
		t.title = fmt.Sprintf("thread %q of %s", t.status.Field("Name"), t.of.title)
		c.inspectSharing(t)
	}
	if !c.frozen && c.isTraced(t) {
		c.Add(errclass.UnsupportedProcess, "%s is being traced", t.title)
	}
	c.inspectCPUModes(t)
	c.inspectHiddenFeatures(t)
	if err := c.inspectScheduling(t); err != nil {
		return err
	}
	return c.inspectNamespaces(t)
}

// inspectSharing finds what CRIU would give a thread from its process's first one.
func (c *container) inspectSharing(t thread) {
	for kind, what := range map[proc.Resource]string{proc.DescriptorTable: "a table of descriptors", proc.Folders: "a working folder"} {
		if same, err := proc.Share(t.of.PID, t.tid, kind); err == nil && !same && !isEnding(t.of.PID) && !isEnding(t.tid) {
			c.Add(errclass.UnsupportedProcess, "%s has %s of its own", t.title, what)
		}
	}
}

// isTraced leaves out the shim, which holds a thread for a moment in tracee.MendWaits.
func (c *container) isTraced(t thread) bool {
	tracer := t.status.Tracer()
	return tracer != 0 && tracer != c.shimPid()
}

// shimPid is 0 once the container has ended.
func (c *container) shimPid() int {
	first, _ := proc.StatOf(c.initPid)
	return first.PPID
}

// inspectKinship finds what CRIU would set as fork does.
func (c *container) inspectKinship(p process) error {
	if p.PID == c.initPid {
		return nil
	}
	if same, _ := proc.Share(p.PID, p.stat.PPID, proc.Folders); same && !isEnding(p.PID) {
		c.addPassing(errclass.UnsupportedProcess, "%s shares its working folder with its parent (CLONE_FS)", p.title)
	}
	if p.stat.ExitSignal != int(unix.SIGCHLD) {
		c.addPassing(errclass.UnsupportedProcess, "%s ends with signal %d to its parent, not SIGCHLD", p.title, p.stat.ExitSignal)
	}
	return nil
}

// isEnding is true of a task that is letting go of all that it shares.
func isEnding(tid int) bool {
	stat, err := proc.StatOfThread(tid)
	return err != nil || stat.Exiting()
}

// inspectCPUModes finds the modes that a restored thread would start without.
func (c *container) inspectCPUModes(t thread) {
	if modes := t.status.Field("x86_Thread_features"); modes != "" {
		c.Add(errclass.UnsupportedProcess, "%s has a shadow stack (%s)", t.title, modes)
	}
	if mask := t.status.Field("untag_mask"); mask != "" && mask != ownStatus().Field("untag_mask") {
		c.Add(errclass.UnsupportedProcess, "%s uses tagged addresses", t.title)
	}
	for name, restricted := range map[string][]string{
		"Speculation_Store_Bypass":  {"thread mitigated", "thread force mitigated"},
		"SpeculationIndirectBranch": {"conditional disabled", "conditional force disabled"},
	} {
		mode := t.status.Field(name)
		if slices.Contains(restricted, mode) && mode != ownStatus().Field(name) && (!strings.Contains(mode, "force") || !seccompHardens()) {
			c.Add(errclass.UnsupportedProcess, "%s has restricted speculation (%s)", t.title, name)
		}
	}
}

func (c *container) inspectScheduling(t thread) error {
	const fullCapacity = 1024
	attributes, err := unix.SchedGetAttr(t.tid, 0)
	if err != nil {
		return err
	}
	realTime := attributes.Policy == unix.SCHED_FIFO || attributes.Policy == unix.SCHED_RR
	switch {
	case attributes.Policy == unix.SCHED_DEADLINE:
		c.Add(errclass.UnsupportedProcess, "%s runs under SCHED_DEADLINE", t.title)
	case !slices.Contains(carriedPolicies, attributes.Policy):
		c.Add(errclass.UnsupportedProcess, "%s runs under scheduling policy %d", t.title, attributes.Policy)
	case !realTime && attributes.Util_min != 0, attributes.Util_max != 0 && attributes.Util_max != fullCapacity:
		c.Add(errclass.UnsupportedProcess, "%s has a utilization clamp", t.title)
	}
	// A restored thread gets the cookie of the shim, if that has one.
	if cookie := coreCookie(t.tid); cookie != 0 {
		if shim := c.shimPid(); shim != 0 && cookie != coreCookie(shim) {
			c.Add(errclass.UnsupportedProcess, "%s uses core scheduling", t.title)
		}
	}
	return nil
}

// coreCookie returns 0 on a machine without core scheduling.
func coreCookie(tid int) (cookie uint64) {
	_, _, _ = unix.Syscall6(unix.SYS_PRCTL, unix.PR_SCHED_CORE, unix.PR_SCHED_CORE_GET, uintptr(tid), unix.PR_SCHED_CORE_SCOPE_THREAD, uintptr(unsafe.Pointer(&cookie)), 0)
	return cookie
}
