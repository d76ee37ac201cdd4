package sleepers

import (
	"slices"

	"golang.org/x/arch/x86/x86asm"
	"golang.org/x/sys/unix"
)

const (
	sysPoll, sysEpollWait = unix.SYS_POLL, unix.SYS_EPOLL_WAIT
	stopHidesCall         = false

	// The kernel's own results for an interrupted call.
	restartUnlessHandled = -514 // ERESTARTNOHAND
	restartFromBlock     = -516 // ERESTART_RESTARTBLOCK

	codeSegment64 = 0x33
)

func interruptedCall(r *unix.PtraceRegs, _ call) (call, bool) {
	c := call{r.Orig_rax, [6]uint64{r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9}, r.Rsp, r.Rip}
	return c, r.Cs == codeSegment64 && (int64(r.Rax) == restartFromBlock || int64(r.Rax) == -int64(unix.EINTR))
}

// isAboutToRestart reports a thread whose next instruction calls restart_syscall.
func isAboutToRestart(tid int, r *unix.PtraceRegs) bool {
	const syscall = "\x0f\x05"
	return r.Rax == unix.SYS_RESTART_SYSCALL && string(peekStopped(tid, r.Rip, len(syscall))) == syscall
}

func repeat(r *unix.PtraceRegs, c call) {
	result := int64(restartUnlessHandled)
	r.Rax, r.Orig_rax = uint64(result), c.number
	r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9 = c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5]
}

// spareMemory returns the far end of the red zone, which no signal's frame overwrites, unless the caller uses that zone.
func spareMemory(c call) (address uint64, has bool) {
	const redZone = 128
	address = c.stack - redZone
	limit, _ := c.limit()
	for i, arg := range c.args {
		if arg >= address && arg < c.stack && (i != limit.argument || arg != address) {
			return 0, false
		}
	}
	return address, true
}

// argumentRegisters holds each one in all its widths, the widest first.
var argumentRegisters = [6][]x86asm.Reg{
	{x86asm.RDI, x86asm.EDI, x86asm.DI, x86asm.DIB},
	{x86asm.RSI, x86asm.ESI, x86asm.SI, x86asm.SIB},
	{x86asm.RDX, x86asm.EDX, x86asm.DX, x86asm.DL, x86asm.DH},
	{x86asm.R10, x86asm.R10L, x86asm.R10W, x86asm.R10B},
	{x86asm.R8, x86asm.R8L, x86asm.R8W, x86asm.R8B},
	{x86asm.R9, x86asm.R9L, x86asm.R9W, x86asm.R9B},
}

// isSpare reports whether the program cannot notice a change of an argument's register, which the kernel would preserve.
func isSpare(tid int, c call, argument int) bool {
	const longestInstruction = 15
	return isDead(func(at uint64) []byte { return peekStopped(tid, at, longestInstruction) }, c.next, argumentRegisters[argument])
}

// isDead reports whether every path from start overwrites the register, calls or returns, before it
// reads the register or the red zone, or makes another system call.
func isDead(fetch func(address uint64) []byte, start uint64, register []x86asm.Reg) bool {
	const mostInstructions = 64
	seen := map[uint64]bool{}
	for paths := []uint64{start}; len(paths) > 0; {
		at := paths[len(paths)-1]
		if paths = paths[:len(paths)-1]; seen[at] {
			continue
		}
		seen[at] = true
		inst, err := x86asm.Decode(fetch(at), 64)
		if err != nil || inst.Op == 0 || inst.Op == x86asm.SYSCALL || len(seen) > mostInstructions {
			return false
		}
		next := at + uint64(inst.Len)
		offset, jumps := inst.Args[0].(x86asm.Rel)
		overwrites := (inst.Op == x86asm.MOV || inst.Op == x86asm.LEA || inst.Op == x86asm.POP) && isAmong(inst.Args[0], register[:2])
		switch {
		case inst.Op == x86asm.RET, inst.Op == x86asm.CALL, overwrites && !reads(inst.Args[1], register):
		case inst.Op == x86asm.XOR && inst.Args[0] == inst.Args[1] && isAmong(inst.Args[0], register[:2]):
		case slices.ContainsFunc(inst.Args[:], func(arg x86asm.Arg) bool { return reads(arg, register) }), inst.Op == x86asm.JMP && !jumps:
			return false
		case inst.Op == x86asm.JMP:
			paths = append(paths, next+uint64(offset))
		case jumps:
			paths = append(paths, next, next+uint64(offset))
		default:
			paths = append(paths, next)
		}
	}
	return true
}

func isAmong(arg x86asm.Arg, registers []x86asm.Reg) bool {
	register, is := arg.(x86asm.Reg)
	return is && slices.Contains(registers, register)
}

func reads(arg x86asm.Arg, register []x86asm.Reg) bool {
	const nearEnd = -112 // of what spareMemory takes
	if memory, is := arg.(x86asm.Mem); is {
		return slices.Contains(register, memory.Base) || slices.Contains(register, memory.Index) || memory.Base == x86asm.RSP && memory.Disp < nearEnd
	}
	return isAmong(arg, register)
}
