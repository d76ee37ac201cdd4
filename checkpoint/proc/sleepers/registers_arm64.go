package sleepers

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// These calls do not exist here.
	sysPoll, sysEpollWait = 1<<32 + 1, 1<<32 + 2
	// The result takes the first argument's place, and ptrace does not show the original.
	stopHidesCall = true

	instructionSize = 4
)

// interruptedCall also counts a call that the kernel has already rewound.
func interruptedCall(r *unix.PtraceRegs, entered call) (call, bool) {
	same := r.Regs[8] == entered.number && r.Sp == entered.stack && slices.Equal(r.Regs[1:6], entered.args[1:])
	failed := r.Pc == entered.next && int64(r.Regs[0]) == -int64(unix.EINTR)
	rewound := r.Pc == entered.next-instructionSize && r.Regs[0] == entered.args[0]
	return entered, same && (failed || rewound)
}

// isAboutToRestart reports a thread whose next instruction calls restart_syscall.
func isAboutToRestart(tid int, r *unix.PtraceRegs) bool {
	const svc = "\x01\x00\x00\xd4"
	return r.Regs[8] == unix.SYS_RESTART_SYSCALL && string(peekStopped(tid, r.Pc, len(svc))) == svc
}

func repeat(r *unix.PtraceRegs, c call) {
	r.Pc, r.Regs[8] = c.next-instructionSize, c.number
	copy(r.Regs[:], c.args[:])
}

// spareMemory finds none, since there is no red zone.
func spareMemory(call) (address uint64, has bool) { return 0, false }

// isSpare reports whether the program cannot notice a change of an argument's register: the code
// that follows calls or returns before any instruction could name it.
func isSpare(tid int, c call, argument int) bool {
	const (
		mostInstructions   = 12
		ret, svc           = 0xd65f03c0, 0xd4000001
		opcodeShift, b, bl = 26, 0b000101, 0b100101
		registerMask       = 0x1f
	)
	if argument == 0 {
		return true // The result overwrites it.
	}
	for code := range slices.Chunk(peekStopped(tid, c.next, mostInstructions*instructionSize), instructionSize) {
		switch inst := binary.LittleEndian.Uint32(code); {
		case inst == ret, inst>>opcodeShift == bl:
			return true
		case inst == svc, inst>>opcodeShift == b:
			return false
		case slices.ContainsFunc([]int{0, 5, 10, 16}, func(shift int) bool { return int(inst>>shift&registerMask) == argument }):
			return false
		}
	}
	return false
}
