package preflight

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/api/v1alpha1"
)

// process is one process under inspection.
type process struct {
	procfs.Proc
	// title names it in a message.
	title     string
	container string
	stat      procfs.ProcStat
	// anonymousBytes counts the pages that it shares, too.
	anonymousBytes int64
}

func (p process) path(format string, args ...any) string {
	return fmt.Sprintf("/proc/%d/", p.PID) + fmt.Sprintf(format, args...)
}

func (c *container) inspectProcess(pid int, all []int) error {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return err
	}
	stat, err := proc.Stat()
	if err != nil {
		return err
	}
	status, err := proc.NewStatus()
	if err != nil {
		return err
	}
	p := process{proc, fmt.Sprintf("%q in container %s", stat.Comm, c.name), c.name, stat, int64(status.RssAnon + status.VmSwap)}
	if pid != c.initPid && !slices.Contains(all, stat.PPID) {
		c.addPassing(v1alpha1.ReasonExecSessionOpen, "%s was started from outside it", p.title)
		return nil
	}
	c.MemoryBytes += int64(status.RssAnon + status.RssShmem + status.VmSwap)
	c.processes[pid] = p

	if text, _ := os.ReadFile(p.path("status")); len(text) > 0 && !strings.Contains(string(text), "\nTracerPid:\t0\n") {
		c.Add(v1alpha1.ReasonUnsupportedProcess, "%s is being traced", p.title)
	} else {
		c.inspectState(p)
	}
	if !mayReadLimits(pid) {
		c.Add(v1alpha1.ReasonUnsupportedProcess, "%s runs as %d:%d, and without CAP_SYS_RESOURCE this node can dump only processes of root",
			p.title, status.UIDs[0], status.GIDs[0])
	}
	if c.stock && !mayListPages(status.VmSize) {
		c.Add(v1alpha1.ReasonUnsupportedProcess, "%s has reserved %d GiB of address space, which CRIU can dump only with vm.overcommit_memory=1", p.title, status.VmSize>>30)
	}
	for _, inspect := range []func(process) error{c.inspectNamespaces, c.inspectDescriptors, c.inspectMappings, c.inspectHoldings} {
		if err := inspect(p); err != nil {
			return err
		}
	}
	return nil
}

// mayListPages makes the allocation that CRIU does: an iovec for each page, touched or not.
// The CRIU engine hides reservations from it.
func mayListPages(addressSpace uint64) bool {
	size := int(addressSpace)/os.Getpagesize()*unix.SizeofIovec + 1
	list, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return err == nil && unix.Munmap(list) == nil
}

// mayReadLimits makes the call that CRIU fails on.
func mayReadLimits(pid int) bool {
	return unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, new(unix.Rlimit)) != unix.EPERM
}

func (c *container) inspectNamespaces(p process) error {
	for _, kind := range []string{"mnt", "net", "ipc", "uts", "pid", "pid_for_children", "user", "cgroup", "time"} {
		own, err := os.Readlink(p.path("ns/%s", kind))
		if kind == "time" && vanished(err) {
			continue // Not every kernel has them.
		} else if err != nil {
			return err
		}
		// The first process's own user and child PID namespaces need other models.
		model := fmt.Sprintf("/proc/%d/ns/%s", c.initPid, strings.TrimSuffix(kind, "_for_children"))
		if kind == "user" {
			model = "/proc/self/ns/user"
		}
		expected, err := os.Readlink(model)
		if err != nil {
			return err
		}
		if own != expected {
			c.Add(v1alpha1.ReasonUnsupportedNamespace, "%s has a %s namespace of its own", p.title, strings.TrimSuffix(kind, "_for_children"))
		}
	}
	return nil
}
