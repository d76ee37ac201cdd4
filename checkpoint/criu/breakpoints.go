package criu

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hastenBreakpoints makes CRIU's hardware breakpoints quick to set, until stop is called.
//
// A breakpoint is a perf event, and the first such event on a node waits some 15 ms for an RCU grace
// period. So this opens one beforehand, which counts nothing.
func hastenBreakpoints() (stop func()) {
	stopped := make(chan struct{})
	go func() {
		event := unix.PerfEventAttr{Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_DUMMY, Bits: unix.PerfBitDisabled}
		event.Size = uint32(unsafe.Sizeof(event))
		if fd, err := unix.PerfEventOpen(&event, 0, -1, -1, unix.PERF_FLAG_FD_CLOEXEC); err == nil {
			<-stopped
			_ = unix.Close(fd)
		}
	}()
	return sync.OnceFunc(func() { close(stopped) })
}
