package preflight

import (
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
func permittedState(pid int) (permitted uint64, err error) {
	ask := func(g *tracee.Guest) error {
		if err := g.CallWith(permitted, unix.SYS_ARCH_PRCTL, getPermittedState); err != nil {
			return err
		}
		return g.Fetch(&permitted)
	}
	err = tracee.Halt(pid, func(h tracee.Halted) error { return h.Borrow(pid, ask) })
	return permitted, err
}

// CheckVectors has nothing to find: CRIU saves all the vector registers of amd64.
func CheckVectors(checkpoint.Pod) error { return nil }
