package preflight

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/features"
	"drover.dev/drover/checkpoint/proc/tracee"
	"drover.dev/drover/internal/errclass"
)

const (
	getSupportedState = 0x1021 // ARCH_GET_XCOMP_SUPP
	getPermittedState = 0x1022 // ARCH_GET_XCOMP_PERM
	tileData          = 1 << 18
)

var machineHasAMX = sync.OnceValue(func() bool {
	var supported uint64
	_, _, errno := unix.Syscall(unix.SYS_ARCH_PRCTL, getSupportedState, uintptr(unsafe.Pointer(&supported)), 0)
	return errno == 0 && supported&tileData != 0
})

// inspectRegisters finds leave to use AMX, without which a restored process's next such instruction kills it.
// Only the process can ask about that, so it is stopped for a moment.
func (c *container) inspectRegisters(p process) error {
	if !machineHasAMX() || !c.mayUse(features.AMX) {
		return nil
	}
	if permitted, err := permittedState(p.PID); err != nil {
		c.addPassing(errclass.UnsupportedProcess, "%s cannot be asked whether it uses AMX: %v (%s)", p.title, err, features.AMX.Hint())
	} else if permitted&tileData != 0 {
		c.Add(errclass.UnsupportedProcess, "%s uses AMX (%s)", p.title, features.AMX.Hint())
	}
	return nil
}

// permittedState returns the components of the XSAVE area that a running process may use.
func permittedState(pid int) (uint64, error) {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return 0, err
	}
	defer func() { _ = memory.Close() }()
	var answer [8]byte
	err = tracee.Halt(pid, func(h tracee.Halted) error {
		return h.Borrow(pid, func(call tracee.Call) error {
			const size = uint64(len(answer))
			scratch, err := call(unix.SYS_MMAP, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, ^uint64(0), 0)
			if err != nil {
				return err
			}
			if _, err = call(unix.SYS_ARCH_PRCTL, getPermittedState, scratch); err == nil {
				_, err = memory.ReadAt(answer[:], int64(scratch))
			}
			_, unmapErr := call(unix.SYS_MUNMAP, scratch, size)
			return errors.Join(err, unmapErr)
		})
	})
	return binary.NativeEndian.Uint64(answer[:]), err
}

// CheckVectors has nothing to find: CRIU saves all the vector registers of amd64.
func CheckVectors(checkpoint.Pod) error { return nil }
