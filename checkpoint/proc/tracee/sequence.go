package tracee

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// leaveSequence sends a thread that is inside a restartable sequence to its abort handler, as any
// preemption would. The kernel forgets to once the thread has run elsewhere.
func leaveSequence(tid int, regs *unix.PtraceRegs) {
	var config struct { // struct ptrace_rseq_configuration
		area uint64
		_    [4]uint32
	}
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_RSEQ_CONFIGURATION, uintptr(tid), unsafe.Sizeof(config), uintptr(unsafe.Pointer(&config)), 0, 0)
	if errno != 0 || config.area == 0 {
		return
	}
	const sequenceOffset = 8 // of rseq_cs in struct rseq
	var pointer [8]byte
	if _, err := unix.PtracePeekData(tid, uintptr(config.area+sequenceOffset), pointer[:]); err != nil || pointer == [8]byte{} {
		return
	}
	var sequence [32]byte // struct rseq_cs
	if _, err := unix.PtracePeekData(tid, uintptr(binary.NativeEndian.Uint64(pointer[:])), sequence[:]); err != nil {
		return
	}
	start, length, abort := binary.NativeEndian.Uint64(sequence[8:]), binary.NativeEndian.Uint64(sequence[16:]), binary.NativeEndian.Uint64(sequence[24:])
	if regs.PC()-start < length {
		regs.SetPC(abort)
	}
}
