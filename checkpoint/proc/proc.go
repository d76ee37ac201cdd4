// Package proc looks at other processes, and lends threads that may be changed.
package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Gone reports whether err comes from a process that has ended, or from a file of its that has.
func Gone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) }

// Read returns a file in a task's folder, such as "status".
func Read(id int, name string) (string, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", id, name))
	return string(text), err
}

// mounted spares each reading the library's two looks at /proc itself.
var mounted = sync.OnceValues(procfs.NewDefaultFS)

func taskOf(id int) (procfs.Proc, error) {
	tasks, err := mounted()
	if err != nil {
		return procfs.Proc{}, err
	}
	return tasks.Proc(id)
}

// Status is a task's /proc/ID/status.
type Status struct{ procfs.ProcStatus }

// StatusOf fails for a task that is so far gone that it has no ID.
func StatusOf(id int) (Status, error) {
	task, err := taskOf(id)
	if err != nil {
		return Status{}, err
	}
	status, err := task.NewStatus()
	if err == nil && len(status.NSpids) == 0 {
		err = unix.ESRCH
	}
	return Status{status}, err
}

// InnerID is the one that the task has in its container. It is 0 if StatusOf failed.
func (s Status) InnerID() int {
	if len(s.NSpids) == 0 {
		return 0
	}
	return int(s.NSpids[len(s.NSpids)-1])
}

// StatOf reads /proc/ID/stat. It is empty for a task that is gone.
func StatOf(id int) (procfs.ProcStat, error) {
	task, err := taskOf(id)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return task.Stat()
}

// Mounts reads /proc/PID/mountinfo.
func Mounts(pid int) ([]*mountinfo.Info, error) {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil {
		return nil, err
	}
	defer func() { _ = table.Close() }()
	return mountinfo.GetMountsFromReader(table, nil)
}

// Threads lists a process's.
func Threads(pid int) ([]int, error) { return NumbersIn("/proc/%d/task", pid) }

// NumbersIn lists a folder of /proc.
func NumbersIn(format string, args ...any) ([]int, error) {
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

// Field returns a value in a file such as status or fdinfo, or "" if this kernel does not show it.
func Field(text, name string) string {
	_, rest, _ := strings.Cut("\n"+text, "\n"+name+":")
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// HasSignal reports whether a set in a status file, such as "ShdPnd", has a signal.
func HasSignal(status, set string, signal unix.Signal) bool {
	signals, _ := strconv.ParseUint(Field(status, set), 16, 64)
	return signals&(1<<(signal-1)) != 0
}

// Uptime reads the clock by which start times are given.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Every kernel has that clock.
	return time.Duration(now.Nano())
}

// Resource is something that tasks can share.
type Resource int

// The resources, by kcmp's numbers.
const (
	Memory          Resource = 1
	DescriptorTable Resource = 2
	Folders         Resource = 3
	UndoList        Resource = 6
)

// Share reports whether two tasks have the same resource, or both have none.
func Share(a, b int, r Resource) (bool, error) { return compare(a, b, int(r), 0, 0) }

func compare(a, b, kind, ofA, ofB int) (bool, error) {
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(a), uintptr(b), uintptr(kind), uintptr(ofA), uintptr(ofB), 0)
	if errno != 0 {
		return false, errno
	}
	return order == 0, nil
}

// Exiting is the flag PF_EXITING, in the stat of a process that is on its way out.
const Exiting = 0x4
