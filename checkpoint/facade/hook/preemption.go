package hook

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// errPreempted is final: no other means would do.
var errPreempted = errors.New("the kernel preempts eBPF programs on system calls, and then skips them for other threads; boot it with preempt=none or preempt=voluntary")

// checkPreemption has one thread interrupt another's system calls. While the program is preempted on a
// CPU, the kernel does not run it there again, so results would reach a pod unedited.
func checkPreemption(program *ebpf.Program) error {
	const interruptions, interval = 200, 100 * time.Microsecond
	cpus, err := allowedCPUs()
	if err != nil {
		return err
	}
	var done atomic.Bool
	var threads sync.WaitGroup
	goPinned(&threads, cpus[0], func() {
		for !done.Load() {
			_ = unix.Getrusage(unix.RUSAGE_THREAD, new(unix.Rusage))
		}
	})
	goPinned(&threads, cpus[0], func() {
		defer done.Store(true)
		hasten()
		for range interruptions {
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(interval))), nil)
		}
	})
	threads.Wait()
	stats, err := program.Stats()
	if err == nil && stats.RecursionMisses > 0 {
		return errPreempted
	}
	return err
}
