package preflight

import (
	"fmt"
	"os"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// process is one process under inspection.
type process struct {
	procfs.Proc
	// title names it in a message.
	title     string
	container string
	stat      proc.Stat
	// anonymousBytes counts the pages that it shares, too.
	anonymousBytes int64
	sharesMemory   bool
}

func (p process) path(format string, args ...any) string {
	return fmt.Sprintf("/proc/%d/", p.PID) + fmt.Sprintf(format, args...)
}

func (c *container) openProcess(pid int) (p process, status proc.Status, err error) {
	if p.Proc, err = procfs.NewProc(pid); err != nil {
		return p, status, err
	}
	if p.stat, err = proc.StatOf(pid); err != nil {
		return p, status, err
	}
	status, err = proc.StatusOf(pid)
	p.title, p.container, p.anonymousBytes = fmt.Sprintf("%q in container %s", p.stat.Comm, c.name), c.name, int64(status.Bytes("RssAnon", "VmSwap"))
	return p, status, err
}

func (c *container) inspectProcess(pid int) error {
	p, status, err := c.openProcess(pid)
	if err != nil {
		return err
	}
	p.sharesMemory = status.Bytes("RssShmem") > 0
	c.processes[pid] = p

	c.inspectState(p)
	if !mayReadLimits(pid) {
		c.Add(errclass.UnsupportedProcess, "%s runs as %s:%s, and without CAP_SYS_RESOURCE this node can dump only processes of root",
			p.title, strings.Fields(status.Field("Uid"))[0], strings.Fields(status.Field("Gid"))[0])
	}
	if reserved := status.Bytes("VmSize"); c.stock && !mayListPages(reserved) {
		c.Add(errclass.UnsupportedProcess, "%s has reserved %d GiB of address space, which CRIU can dump only with vm.overcommit_memory=1", p.title, reserved>>30)
	}
	return inspectEach(p, c.inspectParent, c.inspectThreads, c.inspectKinship, c.inspectLabel, c.inspectDescriptors, c.inspectHoldings,
		c.inspectMappings, c.inspectMappingFlags, c.inspectRegisters)
}

func inspectEach(p process, inspections ...func(process) error) error {
	for _, inspect := range inspections {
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
