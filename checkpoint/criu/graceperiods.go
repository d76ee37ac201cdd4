package criu

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/freezer"
)

// hastenBreakpoints makes CRIU's hardware breakpoints quick to set, until stop is called.
//
// A breakpoint is a perf event, and the first such event on a node waits some 12 ms for an RCU grace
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

// hastenCgroupMoves makes moves between cgroups quick, until stop is called or a second has passed.
//
// A move waits some 10 ms for an RCU grace period, unless another has just been made, and a restore
// makes two that are far apart. So this process keeps moving to the cgroup that it is in.
func hastenCgroupMoves(ctx context.Context, own freezer.Cgroup) (stop func()) {
	const interval = 2 * time.Millisecond
	ctx, stop = context.WithTimeout(ctx, time.Second)
	go func() {
		procs, err := os.OpenFile(filepath.Join(string(own), "cgroup.procs"), os.O_WRONLY, 0)
		if err != nil {
			return
		}
		defer func() { _ = procs.Close() }()
		for tick := time.Tick(interval); err == nil && ctx.Err() == nil; <-tick {
			_, err = procs.WriteString(strconv.Itoa(os.Getpid()))
		}
	}()
	return stop
}
