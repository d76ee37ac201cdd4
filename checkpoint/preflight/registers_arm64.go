package preflight

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// The register sets of SVE, and of SME's streaming mode and matrix. Each begins with the same header.
const (
	sveSet       = 0x405 // NT_ARM_SVE
	streamingSet = 0x40b // NT_ARM_SSVE
	matrixSet    = 0x40c // NT_ARM_ZA

	setHeaderSize = 16
	largestSVESet = 16 << 10
)

// inspectRegisters has nothing to find while a process runs: see CheckVectors.
func (c *container) inspectRegisters(process) error { return nil }

// CheckVectors fails if a thread of a frozen pod holds SVE or SME state. It must come before the dump, which
// makes each thread call the kernel. That clears the state, so a thread that was frozen in a call has none.
func CheckVectors(pod checkpoint.Pod) error {
	_, noSVE := unix.PrctlRetInt(unix.PR_SVE_GET_VL, 0, 0, 0, 0)
	_, noSME := unix.PrctlRetInt(unix.PR_SME_GET_VL, 0, 0, 0, 0)
	if noSVE != nil && noSME != nil {
		return nil
	}
	for _, c := range pod.Containers {
		pids, err := c.Pids()
		if err != nil {
			return err
		}
		for _, pid := range pids {
			if err := checkVectorsOf(pid); err != nil {
				return fmt.Errorf("%s in container %s: %w", reach.Title(pid), c.Name, err)
			}
		}
	}
	return nil
}

func checkVectorsOf(pid int) error {
	tids, err := proc.Threads(pid)
	var computing []int
	for _, tid := range tids {
		call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/syscall", pid, tid))
		if first, _, _ := strings.Cut(string(call), " "); first == "-1" || strings.HasPrefix(first, "running") {
			computing = append(computing, tid)
		}
	}
	if len(computing) == 0 {
		return err
	}
	// The freezer of cgroup v1 lets no thread stop for a tracer, so there this fails.
	var found error
	err = tracee.Halt(pid, func(tracee.Halted) error {
		for _, tid := range computing {
			if found = checkVectorsOfThread(tid); found != nil {
				break
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("read the SVE registers of a thread that computes: %w", err)
	}
	return found
}

func checkVectorsOfThread(tid int) error {
	for _, kind := range []uintptr{sveSet, streamingSet, matrixSet} {
		set := make([]byte, largestSVESet)
		buffer := unix.Iovec{Base: &set[0], Len: largestSVESet}
		_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETREGSET, uintptr(tid), kind, uintptr(unsafe.Pointer(&buffer)), 0, 0)
		switch {
		case errno == unix.EINVAL: // The machine has no such registers.
		case errno != 0:
			return fmt.Errorf("read the vector registers of a thread: %w", errno)
		case kind == sveSet && holdsSVEState(set[:buffer.Len]):
			return errors.New("a thread is in the midst of SVE code, whose registers CRIU does not save")
		case kind == streamingSet && set[12]&1 != 0, kind == matrixSet && binary.LittleEndian.Uint32(set) > setHeaderSize:
			return errors.New("a thread is in the midst of SME code, whose registers CRIU does not save")
		}
	}
	return nil
}
