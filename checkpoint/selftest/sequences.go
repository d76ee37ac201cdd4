package selftest

import (
	"errors"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sequences is a thread's registration for restartable sequences, which glibc makes for every thread. CRIU can dump
// one only from Linux 5.13 on, and that is the newest thing which a move needs of the kernel.
type sequences struct {
	area []byte
	// taken is how the kernel refuses another registration.
	taken unix.Errno
}

// registerSequences ties the calling goroutine to its thread.
func registerSequences() (sequences, error) {
	runtime.LockOSThread()
	area, err := unix.Mmap(-1, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return sequences{}, err
	}
	s := sequences{area: area}
	// This fails in a program that is linked with glibc, and on a kernel where no program can register.
	_ = s.register()
	s.taken = s.register()
	return s, nil
}

func (s sequences) register() unix.Errno {
	const size, signature = 32, 0x53053053
	_, _, errno := unix.Syscall6(unix.SYS_RSEQ, uintptr(unsafe.Pointer(&s.area[0])), size, 0, signature, 0, 0)
	return errno
}

func (s sequences) check() error {
	if s.register() != s.taken {
		return errors.New("the registration for restartable sequences is lost")
	}
	return nil
}
