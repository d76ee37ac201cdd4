// Package affinity reads and sets the CPUs on which threads may run.
//
// CRIU and the threads that it works on take turns, thousands of times. Each turn that goes to another CPU has to wake
// that one, which in a virtual machine takes longer than the work. So a pause gathers them on one.
package affinity

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// CPUs are in rising order. Nil stands for all that a thread's cgroup has, now or later.
type CPUs []int

// Of lists a thread's.
func Of(tid int) (cpus CPUs, err error) {
	var mask unix.CPUSet
	if err := unix.SchedGetaffinity(tid, &mask); err != nil {
		return nil, fmt.Errorf("read the CPU affinity: %w", err)
	}
	for cpu, count := 0, mask.Count(); len(cpus) < count; cpu++ {
		if mask.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// Set confines a thread to the CPUs.
func (c CPUs) Set(tid int) error {
	var mask unix.CPUSet
	if c == nil {
		mask.Fill()
	}
	for _, cpu := range c {
		mask.Set(cpu)
	}
	if err := unix.SchedSetaffinity(tid, &mask); err != nil {
		return fmt.Errorf("set the CPU affinity: %w", err)
	}
	return nil
}

// SetAll confines every thread of a process. It passes over those that have ended.
func (c CPUs) SetAll(pid int) error {
	tids, err := proc.Threads(pid)
	for _, tid := range tids {
		if err := c.Set(tid); err != nil && !proc.Gone(err) {
			return err
		}
	}
	if proc.Gone(err) {
		return nil
	}
	return err
}

// picks begins anywhere, since each pod's shim has its own.
var picks atomic.Uint32

func init() { picks.Store(rand.Uint32()) }

// PickOne gives each in turn, so that containers which move together get one each.
func (c CPUs) PickOne() CPUs { return CPUs{c[picks.Add(1)%uint32(len(c))]} }
