package proc

import (
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Descriptor is one of a process's, whose pid is as seen inside its container.
type Descriptor struct{ Pid, Fd int }

// CopyDescriptor gives this process a descriptor for another's open file. It fails with EBADF if that is closed.
func CopyDescriptor(pid, fd int) (int, error) {
	var copier Copier
	defer copier.Close()
	return copier.Copy(pid, fd)
}

// Copier is for many descriptors of one process after another. Close it.
type Copier struct{ pid, pidfd int }

// Copy is CopyDescriptor.
func (c *Copier) Copy(pid, fd int) (int, error) {
	if c.pid != pid || pid == 0 {
		c.Close()
		pidfd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			return -1, err
		}
		*c = Copier{pid, pidfd}
	}
	return unix.PidfdGetfd(c.pidfd, fd, 0)
}

// Close leaves the copies open.
func (c *Copier) Close() {
	if c.pid != 0 {
		_ = unix.Close(c.pidfd)
	}
	*c = Copier{}
}

// BorrowIfOpen calls use with a copy of a running process's descriptor, unless that has been closed.
func BorrowIfOpen(pid, fd int, use func(own int) error) error {
	own, err := CopyDescriptor(pid, fd)
	if errors.Is(err, unix.EBADF) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = unix.Close(own) }()
	return use(own)
}

// SameDescription reports whether two descriptors are known to share one open file, with its position.
func SameDescription(pid, fd, otherPid, otherFd int) bool {
	const descriptions = 0 // KCMP_FILE
	same, _ := compare(pid, otherPid, descriptions, fd, otherFd)
	return same
}

// Fds lists a process's descriptors.
func Fds(pid int) ([]int, error) { return NumbersIn("/proc/%d/fd", pid) }

// Info reads a descriptor's fdinfo.
func Info(pid, fd int) (string, error) { return Read(pid, "fdinfo/"+strconv.Itoa(fd)) }

// Flags returns those with which a file is open, or 0 if it has been closed.
func Flags(pid, fd int) int {
	info, _ := Info(pid, fd)
	flags, _ := strconv.ParseInt(Field(info, "flags"), 8, 64)
	return int(flags)
}

// Descriptors yields a process's, each with the name of what it leads to. It passes over what is closed meanwhile.
func Descriptors(pid int) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		files, _ := tableOf(pid)
		for _, file := range files {
			if !yield(file.Fd, file.Name) {
				return
			}
		}
	}
}

// Link is the path that leads to a process's open file.
func Link(pid, fd int) string { return fmt.Sprintf("/proc/%d/fd/%d", pid, fd) }

// SocketOf returns the inode of the socket with that name, or 0 for anything else.
func SocketOf(name string) uint32 {
	if digits, ok := strings.CutPrefix(name, "socket:["); ok {
		number, _ := strconv.ParseUint(strings.TrimSuffix(digits, "]"), 10, 32)
		return uint32(number)
	}
	return 0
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
		if flags := Flags(pid, fd); flags&unix.O_DIRECT != 0 {
			files = append(files, DirectFile{Link(pid, fd), flags&unix.O_ACCMODE != unix.O_RDONLY})
		}
	}
	return files
}
