package hook

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

func allowedCPUs() (cpus []int, err error) {
	var allowed unix.CPUSet
	err = unix.SchedGetaffinity(0, &allowed)
	for cpu := 0; len(cpus) < allowed.Count(); cpu++ {
		if allowed.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, err
}

// goPinned calls do on a spare thread that stays on one CPU.
func goPinned(group *sync.WaitGroup, cpu int, do func()) {
	group.Go(func() { _ = proc.OnSpareThread(func() error { pin(cpu); do(); return nil }) })
}

// pin keeps the calling thread on a CPU, unless that has been taken from this process.
func pin(cpu int) {
	var only unix.CPUSet
	only.Set(cpu)
	_ = unix.SchedSetaffinity(0, &only)
}

// hasten lets the calling thread run as soon as it wakes. Its cgroup may have no share of real time.
func hasten() {
	for _, priority := range []unix.SchedAttr{
		{Flags: unix.SCHED_FLAG_RESET_ON_FORK, Policy: unix.SCHED_FIFO, Priority: 1},
		{Flags: unix.SCHED_FLAG_RESET_ON_FORK, Nice: -20, Runtime: uint64(100 * time.Microsecond)},
	} {
		if unix.SchedSetAttr(0, &priority, 0) == nil {
			return
		}
	}
}
