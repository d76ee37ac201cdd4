package carry

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/utils/cpuset"

	"drover.dev/drover/checkpoint/proc/affinity"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/reach"
)

// cpus is what a machine offers a container.
type cpus struct {
	// Limit is above the number of any CPU of the machine on which the programs started. They size their per-CPU tables by it.
	Limit int
	// Allowed are the container's, in rising order.
	Allowed []int
}

func cpusOf(pid int) (cpus, error) {
	possible, err := readCPUList("/sys/devices/system/cpu/possible")
	if err != nil {
		return cpus{}, err
	}
	// /proc/PID/cpuset is missing from kernels that are built without cgroup v1's controller.
	var candidates []string
	if folder, err := freezer.Folder(pid, "cpuset"); err == nil {
		// A cgroup whose parent does not hand the controller down has that one's CPUs.
		for ; strings.HasPrefix(folder, freezer.FolderAt("", "cpuset")); folder = filepath.Dir(folder) {
			candidates = append(candidates, filepath.Join(folder, "cpuset.cpus.effective"), filepath.Join(folder, "cpuset.effective_cpus"))
		}
	}
	var allowed []int
	for _, file := range append(candidates, "/sys/devices/system/cpu/online") {
		if allowed, err = readCPUList(file); err == nil {
			break
		}
	}
	return cpus{slices.Max(possible) + 1, allowed}, err
}

func readCPUList(file string) ([]int, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	set, err := cpuset.Parse(strings.TrimSpace(string(text)))
	if err == nil && set.IsEmpty() {
		err = fmt.Errorf("%s lists no CPU", file)
	}
	return set.List(), err
}

// pinning returns the CPUs of a thread that may not use all.
func (c cpus) pinning(tid int) ([]int, error) {
	own, err := affinity.Of(tid)
	if err != nil {
		return nil, err
	}
	own = slices.DeleteFunc(own, func(cpu int) bool { _, allowed := slices.BinarySearch(c.Allowed, cpu); return !allowed })
	if len(own) == len(c.Allowed) {
		return nil, nil
	}
	return own, nil
}

// usableOn returns the CPUs of another machine whose numbers a program from this one is ready for.
func (c cpus) usableOn(other cpus) ([]int, error) {
	usable := slices.DeleteFunc(slices.Clone(other.Allowed), func(cpu int) bool { return cpu >= c.Limit })
	if len(usable) == 0 {
		return nil, fmt.Errorf("the container is given the CPUs %s, and its programs know only of the first %d", cpuset.New(other.Allowed...), c.Limit)
	}
	return usable, nil
}

// fit keeps a thread's CPUs if the container still has all its own. Otherwise the container's first CPU
// becomes the first usable one, and so on, so that threads stay apart for as long as there are enough.
func (c cpus) fit(pinned, usable []int) []int {
	if cpuset.New(c.Allowed...).IsSubsetOf(cpuset.New(usable...)) {
		return pinned
	}
	var fitted []int
	for _, cpu := range pinned {
		rank, _ := slices.BinarySearch(c.Allowed, cpu)
		fitted = append(fitted, usable[rank%len(usable)])
	}
	return cpuset.New(fitted...).List()
}

// confine sets the affinity of every thread.
func confine(c reach.Container, to affinity.CPUs) error {
	for _, pid := range c {
		if err := to.SetAll(pid); err != nil {
			return err
		}
	}
	return nil
}
