package carry

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/freezer"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/visitors"
)

// container holds the node's pids of a container's processes, by those inside it.
type container map[int]int

func containerOf(cgroup freezer.Cgroup) (container, error) {
	pids, err := cgroup.PidsByInnerPid()
	if err == nil && pids[1] == 0 {
		err = fmt.Errorf("the container's first process has ended: %w", unix.ESRCH)
	}
	own, _ := visitors.Split(slices.Sorted(maps.Values(pids)), pids[1])
	maps.DeleteFunc(pids, func(_, pid int) bool { _, isOwn := slices.BinarySearch(own, pid); return !isOwn })
	return pids, err
}

func (c container) innerPids() []int { return slices.Sorted(maps.Keys(c)) }

// pid fails for a process that notes name and the container lacks.
func (c container) pid(inner int) (int, error) {
	pid, has := c[inner]
	if !has {
		return 0, fmt.Errorf("process %d: %w", inner, unix.ESRCH)
	}
	return pid, nil
}

// inNamespace calls do on a thread that has entered one of the container's namespaces.
func (c container) inNamespace(kind string, do func() error) error {
	return proc.InNamespace(fmt.Sprintf("/proc/%d/ns/%s", c[1], kind), do)
}

// open opens a path as the container sees it.
func (c container) open(path string, flags int) (int, error) {
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", c[1]), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer closeFd(root)
	for {
		fd, err := unix.Openat2(root, path, &unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS})
		if !errors.Is(err, unix.EAGAIN) { // Any rename on the node may cause that.
			return fd, err
		}
	}
}

// descriptor is one of a process's.
type descriptor struct{ Pid, Fd int }

// borrow calls use with a copy of the descriptor.
func (c container) borrow(d descriptor, use func(fd int) error) error {
	fd, err := proc.CopyDescriptor(c[d.Pid], d.Fd)
	if err == nil {
		err = use(fd)
		closeFd(fd)
	}
	if err != nil {
		return fmt.Errorf("descriptor %d of %s: %w", d.Fd, title(c[d.Pid]), err)
	}
	return nil
}

// reopen opens the file behind one of this process's descriptors anew, without waiting.
func reopen(fd, access int) (int, error) {
	return unix.Open(linkOf(fd), access|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
}

func linkOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func closeFd(fd int) { _ = unix.Close(fd) }

// readiness returns what poll says of a descriptor now.
func readiness(fd int) int16 {
	poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(poll, 0); !errors.Is(err, unix.EINTR) {
			return poll[0].Revents
		}
	}
}

// unreadBytes is FIONREAD.
func unreadBytes(fd int) (int, error) {
	count, err := unix.IoctlGetUint32(fd, unix.TIOCINQ)
	return int(count), err
}

// title names a process in a message.
func title(pid int) string {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	return strconv.Quote(strings.TrimSuffix(string(name), "\n"))
}

// numbersIn lists a folder of /proc.
func numbersIn(format string, args ...any) ([]int, error) {
	folder, err := os.Open(fmt.Sprintf(format, args...))
	if err != nil {
		return nil, err
	}
	defer func() { _ = folder.Close() }()
	names, err := folder.Readdirnames(-1)
	numbers := make([]int, len(names))
	for i, name := range names {
		numbers[i], _ = strconv.Atoi(name)
	}
	return numbers, err
}
