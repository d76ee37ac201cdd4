// Package freezer freezes, thaws and kills a container's cgroup, on cgroup v1
// and v2. It goes to the kernel directly: a container that containerd knows to
// be paused is killed if containerd restarts.
//
// containerd's cgroups module only finds the folders. Its Freeze returns on v2 before the tasks
// are frozen, and on v1 sleeps a millisecond at a time and never gives up. Its Procs walks all
// of a cgroup's files.
package freezer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

const (
	mountPoint = "/sys/fs/cgroup"
	// pollInterval is short because freezing is the first step of the pause.
	pollInterval = 100 * time.Microsecond
)

// Cgroup is the folder of a cgroup that can be frozen.
type Cgroup string

// Unified reports whether this node runs cgroup v2 alone.
func Unified() bool { return cgroups.Mode() == cgroups.Unified }

// FolderAt returns the folder of the cgroup with that path in a controller's hierarchy.
func FolderAt(path, controller string) string {
	if Unified() {
		return filepath.Join(mountPoint, path)
	}
	return filepath.Join(mountPoint, controller, path)
}

// Folder returns that of a process's cgroup for a controller.
func Folder(pid int, controller string) (string, error) {
	legacy, path, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err == nil && !Unified() {
		if path = legacy[controller]; path == "" {
			return "", fmt.Errorf("the %s cgroup controller is not mounted", controller)
		}
	}
	return FolderAt(path, controller), err
}

// MemoryLimit returns that of a process's cgroup, which a resize changes while the container's bundle keeps the first.
// It is the largest number if there is none, or the process has ended.
func MemoryLimit(pid int) int64 {
	name := "memory.limit_in_bytes"
	if Unified() {
		name = "memory.max"
	}
	folder, _ := Folder(pid, "memory")
	text, _ := os.ReadFile(filepath.Join(folder, name))
	limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return math.MaxInt64
	}
	return limit
}

// Of returns the cgroup of a process.
func Of(pid int) (Cgroup, error) {
	folder, err := Folder(pid, "freezer")
	return Cgroup(folder), err
}

// OfContainer is Of for a process of the container with that ID. It fails with ESRCH if the pid has been
// reused or its process is ending: on cgroup v1 that shows in the root, which holds the whole node.
func OfContainer(pid int, id string) (Cgroup, error) {
	cgroup, err := Of(pid)
	if err == nil && !strings.Contains(string(cgroup), id) {
		return "", fmt.Errorf("pid %d is no longer in container %s: %w", pid, id, unix.ESRCH)
	}
	return cgroup, err
}

// At returns the cgroup with that path in its hierarchy.
func At(path string) Cgroup { return Cgroup(FolderAt(path, "freezer")) }

// Path is the inverse of At.
func (c Cgroup) Path() string { return strings.TrimPrefix(string(c), string(At(""))) }

// Freeze returns once every task is frozen. After an error some may be.
func (c Cgroup) Freeze(ctx context.Context) error {
	for {
		// Asking again catches the tasks that v1 misses while they fork.
		if err := c.request("FROZEN", "1"); err != nil {
			return err
		}
		if frozen, err := c.Frozen(); frozen || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return fmt.Errorf("a task in %s does not freeze: %w", c, context.Cause(ctx))
		}
		_ = unix.Nanosleep(new(unix.NsecToTimespec(pollInterval.Nanoseconds())), nil)
	}
}

// Thaw lets the tasks run. A cgroup that is gone counts as thawed.
func (c Cgroup) Thaw() error {
	if err := c.request("THAWED", "0"); !Gone(err) {
		return err
	}
	return nil
}

// Frozen reports whether every task is frozen.
func (c Cgroup) Frozen() (bool, error) {
	if Unified() {
		events, err := c.read("cgroup.events")
		return strings.Contains(events, "frozen 1"), err
	}
	state, err := c.read("freezer.state")
	return state == "FROZEN", err
}

// Pids lists the processes, in rising order.
func (c Cgroup) Pids() ([]int, error) {
	text, err := c.read("cgroup.procs")
	if err != nil {
		return nil, err
	}
	var pids []int
	for field := range strings.FieldsSeq(text) {
		pid, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		pids = append(pids, pid)
	}
	slices.Sort(pids)
	return slices.Compact(pids), nil
}

// PidsByInnerPid lists the processes of a frozen cgroup by the pids that they see.
func (c Cgroup) PidsByInnerPid() (map[int]int, error) {
	pids, err := c.Pids()
	if err != nil {
		return nil, err
	}
	byInner := map[int]int{}
	for _, pid := range pids {
		status, err := proc.StatusOf(pid)
		if err == nil {
			byInner[status.InnerID()] = pid
		} else if !errors.Is(err, unix.ESRCH) {
			return nil, err
		}
	}
	return byInner, nil
}

// Kill ends a frozen cgroup's processes without letting any of them run. On v1
// they die only when thawed, so each is signalled before that.
func (c Cgroup) Kill() error {
	pids, err := c.Pids()
	if Gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	for _, pid := range pids {
		if err := unix.Kill(pid, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("kill %d: %w", pid, err)
		}
	}
	return c.Thaw()
}

func (c Cgroup) request(v1, v2 string) error {
	name, value := "freezer.state", v1
	if Unified() {
		name, value = "cgroup.freeze", v2
	}
	return os.WriteFile(filepath.Join(string(c), name), []byte(value), 0)
}

func (c Cgroup) read(name string) (string, error) {
	data, err := os.ReadFile(filepath.Join(string(c), name))
	return strings.TrimSpace(string(data)), err
}

// Gone reports whether an error comes from a cgroup that does not exist, or no longer does.
func Gone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) }
