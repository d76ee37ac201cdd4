package proc

import (
	"regexp"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EpollName is what the descriptor of an epoll set leads to.
const EpollName = "anon_inode:[eventpoll]"

var watchLine = regexp.MustCompile(`(?m)^tfd: +(\d+) .* ino:(\w+) sdev:(\w+)$`)

// Watch is a file in an epoll set.
type Watch struct {
	// Fd is the number under which it was added, and which may since have been closed.
	Fd       int
	pid, set int
	// earlier counts the set's other files that were added under that number.
	earlier       uint32
	device, inode uint64
}

// Watches lists the files in one of a process's epoll sets.
func Watches(pid, set int) (watches []Watch, err error) {
	const minorBits = 20
	info, err := Info(pid, set)
	earlier := map[int]uint32{}
	for _, fields := range watchLine.FindAllStringSubmatch(info, -1) {
		fd, _ := strconv.Atoi(fields[1])
		inode, _ := strconv.ParseUint(fields[2], 16, 64)
		device, _ := strconv.ParseUint(fields[3], 16, 32)
		watches = append(watches, Watch{fd, pid, set, earlier[fd], unix.Mkdev(uint32(device>>minorBits), uint32(device&(1<<minorBits-1))), inode})
		earlier[fd]++
	}
	return watches, err
}

// IsAt reports whether the process has the watched file as that descriptor.
func (w Watch) IsAt(fd int) bool {
	// The kernel searches the whole set for each comparison. A socket is known by its inode, which no other open file has.
	var stat unix.Stat_t
	if unix.Stat(Link(w.pid, fd), &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFSOCK && stat.Dev == w.device && stat.Ino == w.inode {
		return true
	}
	same, _ := w.Compare(fd)
	return same
}

// Compare is IsAt for whichever file the set watches under that number now. It fails with EBADF if the descriptor
// is closed, and with ENOENT if there is no such file.
func (w Watch) Compare(fd int) (same bool, err error) {
	const sameAsTarget = 7                                    // KCMP_EPOLL_TFD
	slot := [3]uint32{uint32(w.set), uint32(w.Fd), w.earlier} // struct kcmp_epoll_slot
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(w.pid), uintptr(w.pid), sameAsTarget, uintptr(fd), uintptr(unsafe.Pointer(&slot)), 0)
	if errno != 0 {
		return false, errno
	}
	return order == 0, nil
}
