package tracee

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// Borrow lets use make calls in a process, and then puts its state back. It must
// be called from the function that HoldCopy runs.
func Borrow(pid int, use func(*Guest) error) error {
	var saved unix.PtraceRegs
	if err := unix.PtraceGetRegs(pid, &saved); err != nil {
		return err
	}
	instruction, err := findSystemCall(pid, saved.PC())
	if err != nil {
		return err
	}
	leaveSequence(pid, &saved)
	var blocked uint64
	all := ^uint64(0)
	if err := errors.Join(signalMask(unix.PTRACE_GETSIGMASK, pid, &blocked), signalMask(unix.PTRACE_SETSIGMASK, pid, &all)); err != nil {
		return err
	}
	stopped := false
	g := &Guest{Pid: pid}
	g.Call = func(number uint64, args ...uint64) (uint64, error) {
		regs := saved
		setCall(&regs, instruction, number, [6]uint64(append(args, make([]uint64, 6)...)))
		if err := unix.PtraceSetRegs(pid, &regs); err != nil {
			return 0, err
		}
		// The thread stops as it enters the call, and as it leaves.
		for stops := 0; stops < 2; {
			if err := unix.PtraceSyscall(pid, 0); err != nil {
				return 0, err
			}
			status, err := awaitStop(pid)
			switch signal := status.StopSignal(); {
			case err != nil:
				return 0, err
			case signal == unix.SIGTRAP|0x80:
				stops++
			case status>>16 == unix.PTRACE_EVENT_STOP:
			case signal == unix.SIGSTOP: // It cannot be blocked.
				stopped = true
			default:
				return 0, fmt.Errorf("process %d got %v in system call %d", pid, signal, number)
			}
		}
		if err := unix.PtraceGetRegs(pid, &regs); err != nil {
			return 0, err
		}
		if result := int64(resultOf(&regs)); result < 0 && result > -4096 {
			return 0, unix.Errno(-result)
		}
		return resultOf(&regs), nil
	}
	err = errors.Join(use(g), g.unmap())
	if stopped {
		err = errors.Join(err, unix.Kill(pid, unix.SIGSTOP))
	}
	return errors.Join(err, unix.PtraceSetRegs(pid, &saved), signalMask(unix.PTRACE_SETSIGMASK, pid, &blocked))
}

func signalMask(request, tid int, mask *uint64) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(tid), unsafe.Sizeof(*mask), uintptr(unsafe.Pointer(mask)), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

func isSystemCall(tid int, address uint64) bool {
	code := make([]byte, len(systemCall))
	_, err := unix.PtracePeekData(tid, uintptr(address), code)
	return err == nil && string(code) == systemCall
}

// findSystemCall returns the address of a system call instruction: the one at which the thread stands, or one in the vDSO.
func findSystemCall(pid int, at uint64) (uint64, error) {
	for _, near := range []uint64{at - uint64(len(systemCall)), at} {
		if isSystemCall(pid, near) {
			return near, nil
		}
	}
	maps, err := proc.Mappings(pid)
	i := slices.IndexFunc(maps, func(m *procfs.ProcMap) bool { return m.Pathname == "[vdso]" })
	if i < 0 {
		return 0, errors.Join(err, fmt.Errorf("process %d has no vDSO", pid))
	}
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return 0, err
	}
	defer func() { _ = memory.Close() }()
	code := make([]byte, maps[i].EndAddr-maps[i].StartAddr)
	if _, err := memory.ReadAt(code, int64(maps[i].StartAddr)); err != nil {
		return 0, err
	}
	if elf.Class(code[elf.EI_CLASS]) != elf.ELFCLASS64 {
		return 0, fmt.Errorf("process %d: it is no 64-bit program", pid)
	}
	for at := 0; at < len(code); at += instructionAlignment {
		if bytes.HasPrefix(code[at:], []byte(systemCall)) {
			return uint64(maps[i].StartAddr) + uint64(at), nil
		}
	}
	return 0, fmt.Errorf("the vDSO of process %d makes no system call", pid)
}
