package proc

import (
	"fmt"
	"iter"
	"os"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Descriptor is one of a process's, whose pid is as seen inside its container.
type Descriptor struct{ Pid, Fd int }

// CopyDescriptor gives this process a descriptor for another's open file. It fails with EBADF if that is closed.
func CopyDescriptor(pid, fd int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return -1, err
	}
	defer func() { _ = unix.Close(process) }()
	return unix.PidfdGetfd(process, fd, 0)
}

// SameDescription reports whether two descriptors are known to share one open file, with its position.
func SameDescription(pid, fd, otherPid, otherFd int) bool {
	const descriptions = 0 // KCMP_FILE
	same, _ := compare(pid, otherPid, descriptions, fd, otherFd)
	return same
}

// Descriptors yields a process's, each with the name of what it leads to. It passes over what is closed meanwhile.
func Descriptors(pid int) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		process, _ := procfs.NewProc(pid)
		fds, _ := process.FileDescriptors()
		for _, fd := range fds {
			if name, err := os.Readlink(Link(pid, int(fd))); err == nil && !yield(int(fd), name) {
				return
			}
		}
	}
}

// Link is the path that leads to a process's open file.
func Link(pid, fd int) string { return fmt.Sprintf("/proc/%d/fd/%d", pid, fd) }

// SocketOf returns the inode of the socket with that name, or 0 for anything else.
func SocketOf(name string) (inode uint32) {
	_, _ = fmt.Sscanf(name, "socket:[%d]", &inode)
	return inode
}

// DirectFile is a file that is open with O_DIRECT.
type DirectFile struct {
	// Link leads to it.
	Link     string
	Writable bool
}

// DirectFiles passes over what the process closes meanwhile.
func DirectFiles(pid int) (files []DirectFile) {
	for fd, name := range Descriptors(pid) {
		if !strings.HasPrefix(name, "/") {
			continue
		}
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%d", pid, fd))
		_, rest, _ := strings.Cut(string(info), "flags:")
		var flags int
		if _, _ = fmt.Sscanf(rest, "%o", &flags); flags&unix.O_DIRECT != 0 {
			files = append(files, DirectFile{Link(pid, fd), flags&unix.O_ACCMODE != unix.O_RDONLY})
		}
	}
	return files
}
