package tracee

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	systemCall           = "\x01\x00\x00\xd4" // svc #0
	instructionAlignment = 4
)

func setCall(regs *unix.PtraceRegs, instruction, number uint64, args [6]uint64) {
	regs.Pc, regs.Regs[8] = instruction, number
	copy(regs.Regs[:], args[:])
}

func resultOf(regs *unix.PtraceRegs) uint64 { return regs.Regs[0] }

// keepsRegisters reports whether a system call would leave the thread's registers as they are. Any call clears
// the SVE registers and ends streaming mode, which only a thread that is about to make one expects.
func keepsRegisters(tid int) bool {
	const sve, streamingSVE = 0x405, 0x40b // NT_ARM_SVE, NT_ARM_SSVE
	var regs unix.PtraceRegs
	return unix.PtraceGetRegs(tid, &regs) == nil && (isSystemCall(tid, regs.Pc) || !isLive(tid, sve) && !isLive(tid, streamingSVE))
}

// isLive reports whether a set of scalable registers holds more than the plain vector registers do.
func isLive(tid int, set uintptr) bool {
	const fullFormat = 1 // SVE_PT_REGS_SVE
	var header struct {  // struct user_sve_header
		_     [3]uint32
		flags uint16
		_     uint16
	}
	vector := unix.Iovec{Base: (*byte)(unsafe.Pointer(&header)), Len: uint64(unsafe.Sizeof(header))}
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETREGSET, uintptr(tid), set, uintptr(unsafe.Pointer(&vector)), 0, 0)
	return errno != unix.EINVAL && (errno != 0 || header.flags&fullFormat != 0)
}
