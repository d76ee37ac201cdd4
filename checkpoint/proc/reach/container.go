// Package reach gets at a container's processes, their descriptors and their files from outside, by the pids that
// they have inside it.
package reach

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/tracee"
	"drover.dev/drover/checkpoint/proc/visitors"
)

// Container holds the node's pids of a container's processes, by those inside it.
type Container map[int]int

// In lists a cgroup's processes, but for those of execs.
func In(cgroup freezer.Cgroup) (Container, error) {
	pids, err := cgroup.PidsByInnerPid()
	first := Container(pids).First()
	if err == nil && first == 0 {
		err = fmt.Errorf("the container's first process has ended: %w", unix.ESRCH)
	}
	own, _ := visitors.Split(slices.Sorted(maps.Values(pids)), first)
	maps.DeleteFunc(pids, func(_, pid int) bool { _, isOwn := slices.BinarySearch(own, pid); return !isOwn })
	return pids, err
}

// First returns the node's pid of the process that the container began with, or 0. In the pod's PID namespace that is
// not number 1, but the oldest whose parent is elsewhere.
func (c Container) First() (first int) {
	if c[1] != 0 {
		return c[1]
	}
	inside := slices.Sorted(maps.Values(c))
	oldest := uint64(math.MaxUint64)
	for _, inner := range c.InnerPids() {
		stat, err := proc.StatOf(c[inner])
		if _, isChild := slices.BinarySearch(inside, stat.PPID); err == nil && !isChild && stat.Starttime < oldest {
			first, oldest = c[inner], stat.Starttime
		}
	}
	return first
}

// InnerPids are in rising order.
func (c Container) InnerPids() []int { return slices.Sorted(maps.Keys(c)) }

// Pid fails for a process that notes name and the container lacks.
func (c Container) Pid(inner int) (int, error) {
	pid, has := c[inner]
	if !has {
		return 0, fmt.Errorf("process %d: %w", inner, unix.ESRCH)
	}
	return pid, nil
}

// InNamespace calls do on a thread that has entered one of the container's namespaces.
func (c Container) InNamespace(kind string, do func() error) error {
	return proc.InNamespace(c.Namespace(kind), do)
}

// Namespace returns the path of one of them.
func (c Container) Namespace(kind string) string {
	return fmt.Sprintf("/proc/%d/ns/%s", c.First(), kind)
}

// Inside borrows any thread of a process.
func (c Container) Inside(halted tracee.Halted, inner int, use func(*tracee.Guest) error) error {
	pid, err := c.Pid(inner)
	if err != nil {
		return err
	}
	if err := halted.Borrow(pid, use); err != nil {
		return fmt.Errorf("%s: %w", Title(pid), err)
	}
	return nil
}

// Open opens a path as the container sees it.
func (c Container) Open(path string, flags int) (int, error) {
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", c.First()), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer Close(root)
	for {
		fd, err := unix.Openat2(root, path, &unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS})
		if !errors.Is(err, unix.EAGAIN) { // Any rename on the node may cause that.
			return fd, err
		}
	}
}

// Borrow calls use with a copy of the descriptor.
func (c Container) Borrow(d proc.Descriptor, use func(fd int) error) error {
	return c.BorrowEach([]proc.Descriptor{d}, func(_ proc.Descriptor, fd int) error { return use(fd) })
}

// BorrowEach is Borrow for each in turn, up to the first failure.
func (c Container) BorrowEach(all []proc.Descriptor, use func(d proc.Descriptor, fd int) error) error {
	var copier proc.Copier
	defer copier.Close()
	for _, d := range all {
		fd, err := copier.Copy(c[d.Pid], d.Fd)
		if err == nil {
			err = use(d, fd)
			Close(fd)
		}
		if err != nil {
			return fmt.Errorf("descriptor %d of %s: %w", d.Fd, Title(c[d.Pid]), err)
		}
	}
	return nil
}

// Title names a process in a message.
func Title(pid int) string {
	name, _ := proc.Read(pid, "comm")
	return strconv.Quote(strings.TrimSuffix(name, "\n"))
}

// Refusal is the error for state that cannot be carried. It continues a sentence about a process.
type Refusal string

func (r Refusal) Error() string { return "it " + string(r) }
