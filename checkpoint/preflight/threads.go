package preflight

import (
	"fmt"
	"os"
	"slices"
	"strconv"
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
	status status
}

func (t thread) path(name string) string { return t.of.path("task/%d/%s", t.tid, name) }

// status is the text of a status file in /proc.
type status string

func (s status) field(name string) string { return proc.Field(string(s), name) }

var ownStatus = sync.OnceValue(func() status {
	text, _ := os.ReadFile("/proc/self/status")
	return status(text)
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

func (c *container) inspectThread(t thread) error {
	text, err := os.ReadFile(t.path("status"))
	if err != nil {
		return err
	}
	if t.status = status(text); t.tid != t.of.PID {
		t.title = fmt.Sprintf("thread %q of %s", t.status.field("Name"), t.of.title)
		c.inspectSharing(t)
	}
	if !c.frozen && t.status.field("TracerPid") != "0" {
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

// inspectKinship finds what CRIU would set as fork does.
func (c *container) inspectKinship(p process) error {
	const exitSignalField = 38
	if p.PID == c.initPid {
		return nil
	}
	if same, _ := proc.Share(p.PID, p.stat.PPID, proc.Folders); same && !isEnding(p.PID) {
		c.addPassing(errclass.UnsupportedProcess, "%s shares its working folder with its parent (CLONE_FS)", p.title)
	}
	if signal, known := statField(p.PID, exitSignalField); known && signal != int(unix.SIGCHLD) {
		c.addPassing(errclass.UnsupportedProcess, "%s ends with signal %d to its parent, not SIGCHLD", p.title, signal)
	}
	return nil
}

// isEnding is true of a task that is letting go of all that it shares.
func isEnding(tid int) bool {
	const flagsField, exiting = 9, 0x4 // PF_EXITING
	flags, known := statField(tid, flagsField)
	return !known || flags&exiting != 0
}

// statField returns a number from a task's stat file, by its position in proc(5).
func statField(tid, position int) (value int, known bool) {
	const firstAfterName = 3
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/stat", tid))
	fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
	if len(fields) <= position-firstAfterName {
		return 0, false
	}
	value, err := strconv.Atoi(fields[position-firstAfterName])
	return value, err == nil
}

// inspectCPUModes finds the modes that a restored thread would start without.
func (c *container) inspectCPUModes(t thread) {
	if modes := t.status.field("x86_Thread_features"); modes != "" {
		c.Add(errclass.UnsupportedProcess, "%s has a shadow stack (%s)", t.title, modes)
	}
	if mask := t.status.field("untag_mask"); mask != "" && mask != ownStatus().field("untag_mask") {
		c.Add(errclass.UnsupportedProcess, "%s uses tagged addresses", t.title)
	}
	for name, restricted := range map[string][]string{
		"Speculation_Store_Bypass":  {"thread mitigated", "thread force mitigated"},
		"SpeculationIndirectBranch": {"conditional disabled", "conditional force disabled"},
	} {
		mode := t.status.field(name)
		if slices.Contains(restricted, mode) && mode != ownStatus().field(name) && (!strings.Contains(mode, "force") || !seccompHardens()) {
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
		const parentField = 4
		if shim, known := statField(c.initPid, parentField); known && cookie != coreCookie(shim) {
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
