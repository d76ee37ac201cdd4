package main

import (
	"fmt"
	"os"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func init() { fixtures["inline-waits"] = inlineWaits }

// inlineCall reads the register of the last argument after the call.
func inlineCall(number, a1, a2, a3, a4 uintptr) (kept uintptr)

// inlineWaits has children that wait for an hour with a timeout that cannot be shortened, and end if the call returns.
func inlineWaits() func() {
	set := uintptr(get(unix.EpollCreate1(unix.EPOLL_CLOEXEC)))
	var checks []func()
	for _, c := range [][5]uintptr{
		{unix.SYS_FUTEX, uintptr(unsafe.Pointer(&neverWoken)), 0, 0, uintptr(unsafe.Pointer(&oneHour))},
		{unix.SYS_EPOLL_PWAIT, set, uintptr(unsafe.Pointer(&oneEvent)), 1, uintptr(time.Hour.Milliseconds())},
	} {
		child, call := forkWaiter(&c), fmt.Sprintf("%d %#x %#x %#x %#x ", c[0], c[1], c[2], c[3], c[4])
		check := func() {
			await("the call "+call, func() bool {
				equal("that the call "+call+"has returned", status(child, "State")[0] == 'Z', false)
				return strings.HasPrefix(string(get(os.ReadFile(fmt.Sprintf("/proc/%d/syscall", child)))), call)
			})
		}
		check()
		checks = append(checks, check)
	}
	return all(checks...)
}

//go:nosplit
func forkWaiter(c *[5]uintptr) int {
	pid := fork()
	if pid == 0 {
		inlineCall(c[0], c[1], c[2], c[3], c[4])
		raw(unix.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return pid
}
