package main

import (
	"fmt"
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are passed to calls as numbers, so they must not be on a stack.
var (
	oneHour    = unix.Timespec{Sec: 3600}
	noSignals  uint64
	neverWoken uint32
	oneEvent   unix.EpollEvent
)

// sleepers has threads that wait for an hour or for ever, in each kind of call that a stop ends. None may
// return, and after a move each timeout must be what was left of it.
func sleepers() func() {
	const hour, noTimeout = time.Hour, -1
	set, hourAt := uintptr(get(unix.EpollCreate1(unix.EPOLL_CLOEXEC))), uintptr(unsafe.Pointer(&oneHour))
	pair := get(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	must(unix.SetsockoptTimeval(pair[0], unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 3600}))
	type wait struct {
		number  uintptr
		args    [6]uintptr
		timeout int
	}
	event := uintptr(unsafe.Pointer(&oneEvent))
	waits := map[string]wait{
		"epoll_pwait":  {unix.SYS_EPOLL_PWAIT, [6]uintptr{set, event, 1, uintptr(hour.Milliseconds())}, 3},
		"sigtimedwait": {unix.SYS_RT_SIGTIMEDWAIT, [6]uintptr{uintptr(unsafe.Pointer(&noSignals)), 0, 0, 8}, noTimeout},
		"read":         {unix.SYS_READ, [6]uintptr{uintptr(pair[0]), event, 1}, noTimeout},
	}
	if runtime.GOARCH == "amd64" {
		waits["epoll_pwait2"] = wait{unix.SYS_EPOLL_PWAIT2, [6]uintptr{set, event, 1, hourAt}, 3}
		waits["nanosleep"] = wait{unix.SYS_NANOSLEEP, [6]uintptr{hourAt}, 0}
		waits["futex"] = wait{unix.SYS_FUTEX, [6]uintptr{uintptr(unsafe.Pointer(&neverWoken)), 0, 0, hourAt}, 3}
	}
	var returned atomic.Value
	tids, before := map[string]int{}, time.Now()
	for name, w := range waits {
		started := make(chan int)
		go func() {
			runtime.LockOSThread()
			must(unix.PthreadSigmask(unix.SIG_BLOCK, &unix.Sigset_t{Val: [16]uint64{math.MaxUint64}}, nil))
			started <- unix.Gettid()
			_, _, errno := unix.Syscall6(w.number, w.args[0], w.args[1], w.args[2], w.args[3], w.args[4], w.args[5])
			returned.Store(fmt.Sprint(name, ": ", errno))
		}()
		tids[name] = <-started
	}
	timeout := func(name string) time.Duration {
		var args [7]uint64
		await(name, func() bool {
			equal("the call that has returned", returned.Load(), nil)
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", tids[name]))
			_, err := fmt.Sscan(string(text), &args[6], &args[0], &args[1], &args[2], &args[3])
			return err == nil && uintptr(args[6]) == waits[name].number
		})
		switch at := waits[name].timeout; {
		case at == noTimeout:
			return 0
		case name == "epoll_pwait":
			return time.Duration(args[at]) * time.Millisecond
		default:
			var spec unix.Timespec
			get(unix.ProcessVMReadv(os.Getpid(), []unix.Iovec{{Base: (*byte)(unsafe.Pointer(&spec)), Len: 16}}, []unix.RemoteIovec{{Base: uintptr(args[at]), Len: 16}}, 0))
			return time.Duration(spec.Nano())
		}
	}
	for name := range waits {
		timeout(name)
	}
	clockOffsets := func() string { text, _ := os.ReadFile("/proc/self/timens_offsets"); return string(text) }
	after, checked, offsets := time.Now(), time.Now(), clockOffsets()
	return func() {
		moved := clockOffsets() != offsets
		for name, w := range waits {
			left := timeout(name)
			if w.timeout != noTimeout && (left < hour-time.Since(before) || moved && left > hour-checked.Sub(after)) {
				panic(fmt.Sprintf("%s waits for %s more, after %s of an hour", name, left, time.Since(before)))
			}
		}
		equal("the program's own timeout", oneHour.Sec, 3600)
		checked, offsets = time.Now(), clockOffsets()
	}
}
