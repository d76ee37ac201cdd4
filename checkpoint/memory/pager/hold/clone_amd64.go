package hold

import (
	"slices"

	"golang.org/x/sys/unix"
)

// restartFailedClone makes a stopped thread whose fork has just failed at the limit make it again, and reports whether there was one.
func restartFailedClone(tid int, _ sleepingCall) bool {
	const restartAlways = 513 // ERESTARTNOINTR
	var regs unix.PtraceRegs
	if unix.PtraceGetRegs(tid, &regs) != nil || -regs.Rax != uint64(unix.EAGAIN) ||
		!slices.Contains([]uint64{unix.SYS_CLONE, unix.SYS_CLONE3, unix.SYS_FORK, unix.SYS_VFORK}, regs.Orig_rax) {
		return false
	}
	regs.Rax = ^uint64(restartAlways - 1)
	return unix.PtraceSetRegs(tid, &regs) == nil
}
