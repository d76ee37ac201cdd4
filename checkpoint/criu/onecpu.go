package criu

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/affinity"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// fewProcesses is how many CRIU restores faster on one CPU. It works on several at once, but on their threads in turn.
const fewProcesses = 4

// joinThreads puts runc and CRIU on the CPUs of the container's first thread. A failure costs only time.
func (d *Dump) joinThreads() {
	first, _ := d.bundle.Pid()
	cpus, err := affinity.Of(first)
	if err != nil {
		return
	}
	runc := d.runc.Process.Pid
	tids, _ := proc.Threads(runc)
	for _, tid := range tids {
		_ = cpus.Set(tid)
		children, _ := proc.Read(runc, fmt.Sprintf("task/%d/children", tid))
		for child := range strings.FieldsSeq(children) {
			pid, _ := strconv.Atoi(child)
			_ = cpus.Set(pid)
		}
	}
}

// gatherRestore puts a CRIU that waits in a container's cgroup on one CPU, if that helps, and reports whether it has.
// All that it restores inherits that.
func gatherRestore(cgroup freezer.Cgroup, images image.Dir) bool {
	waiting, _ := cgroup.Pids()
	processes, _ := images.Processes()
	if len(waiting) != 1 || len(processes) > fewProcesses {
		return false
	}
	cpus, err := affinity.Of(waiting[0])
	return err == nil && cpus.PickOne().Set(waiting[0]) == nil
}

// disperse gives every thread all of its cgroup's CPUs.
func disperse(cgroup freezer.Cgroup) error {
	pids, err := cgroup.Pids()
	for _, pid := range pids {
		err = errors.Join(err, affinity.CPUs(nil).SetAll(pid))
	}
	return err
}
