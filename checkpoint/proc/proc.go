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
	"golang.org/x/sys/unix"
)

// Gone reports whether err comes from a process that has ended, or from a file of its that has.
func Gone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) }

// readBuffers hold most of a task's files whole.
var readBuffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

// Read returns a file in a task's folder, such as "status". A pause reads several for each thread, and
// os.ReadFile makes twice the system calls.
func Read(id int, name string) (string, error) {
	path := "/proc/" + strconv.Itoa(id) + "/" + name
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	buffer := readBuffers.Get().(*[16 << 10]byte)
	defer readBuffers.Put(buffer)
	var text strings.Builder
	for {
		n, err := unix.Read(fd, buffer[:])
		if err != nil {
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
		} else if n == 0 {
			return text.String(), nil
		}
		text.Write(buffer[:n])
	}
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
	rest, isFirst := strings.CutPrefix(text, name+":")
	if !isFirst {
		_, rest, _ = strings.Cut(text, "\n"+name+":")
	}
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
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
