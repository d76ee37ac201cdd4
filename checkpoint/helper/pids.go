package helper

import (
	"os"
	"strconv"
	"syscall"
	"unsafe"
)

const lastPidFile = "/proc/sys/kernel/ns_last_pid"

// countPids sets the last pid that its namespace has given out to its argument. Without one it prints the last before
// its own, and goes back to that. Where the number is beyond this node's highest it starts over, as the kernel would.
func countPids() error {
	last := strconv.Itoa(os.Getpid() - 1)
	if len(os.Args) > 1 {
		last = os.Args[1]
	} else if _, err := os.Stdout.WriteString(last); err != nil {
		return err
	}
	counter, err := syscall.Open(lastPidFile, syscall.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// Any other kind of call could have Go start a thread, which would take a pid.
	for _, number := range []string{last, "1"} {
		if _, _, errno := syscall.RawSyscall(syscall.SYS_WRITE, uintptr(counter), uintptr(unsafe.Pointer(unsafe.StringData(number))), uintptr(len(number))); errno != 0 {
			err = errno
			continue
		}
		_, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return err
}
