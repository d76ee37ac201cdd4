package tracee

import "golang.org/x/sys/unix"

const (
	systemCall           = "\x0f\x05"
	instructionAlignment = 1
)

func setCall(regs *unix.PtraceRegs, instruction, number uint64, args [6]uint64) {
	regs.Rip, regs.Rax, regs.Orig_rax = instruction, number, ^uint64(0)
	regs.Rdi, regs.Rsi, regs.Rdx, regs.R10, regs.R8, regs.R9 = args[0], args[1], args[2], args[3], args[4], args[5]
}

func resultOf(regs *unix.PtraceRegs) uint64 { return regs.Rax }

// keepsRegisters reports whether a system call would leave the thread's registers as they are.
func keepsRegisters(int) bool { return true }
