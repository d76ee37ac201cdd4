package hold

import "golang.org/x/sys/unix"

// restartFailedClone makes a stopped thread whose fork has just failed at the limit make it again, and reports whether there was one.
// The result has replaced the first argument, which the kernel shows only while the call is under way.
func restartFailedClone(tid int, call sleepingCall) bool {
	const instructionSize = 4
	var regs unix.PtraceRegs
	if call.number != unix.SYS_CLONE && call.number != unix.SYS_CLONE3 || unix.PtraceGetRegs(tid, &regs) != nil || -regs.Regs[0] != uint64(unix.EAGAIN) {
		return false
	}
	regs.Regs[0], regs.Pc = call.firstArgument, regs.Pc-instructionSize
	return unix.PtraceSetRegs(tid, &regs) == nil
}
