package proc

import (
	"fmt"
	"os"
	"strings"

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

// DirectFile is a file that is open with O_DIRECT.
type DirectFile struct {
	// Link leads to it.
	Link     string
	Writable bool
}

// DirectFiles passes over what the process closes meanwhile.
func DirectFiles(pid int) (files []DirectFile) {
	folder := fmt.Sprintf("/proc/%d/", pid)
	descriptors, _ := os.ReadDir(folder + "fd")
	for _, fd := range descriptors {
		link := folder + "fd/" + fd.Name()
		if name, _ := os.Readlink(link); !strings.HasPrefix(name, "/") {
			continue
		}
		info, _ := os.ReadFile(folder + "fdinfo/" + fd.Name())
		_, rest, _ := strings.Cut(string(info), "flags:")
		var flags int
		if _, _ = fmt.Sscanf(rest, "%o", &flags); flags&unix.O_DIRECT != 0 {
			files = append(files, DirectFile{link, flags&unix.O_ACCMODE != unix.O_RDONLY})
		}
	}
	return files
}
