package proc

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EpollName is what the descriptor of an epoll set leads to.
const EpollName = "anon_inode:[eventpoll]"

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
	for line := range strings.Lines(info) {
		if !strings.HasPrefix(line, "tfd:") {
			continue
		}
		word := func(name string) string {
			_, rest, _ := strings.Cut(line, name)
			rest = strings.TrimSpace(rest)
			value, _, _ := strings.Cut(rest, " ")
			return value
		}
		fd, _ := strconv.Atoi(word("tfd:"))
		inode, _ := strconv.ParseUint(word(" ino:"), 16, 64)
		device, _ := strconv.ParseUint(word(" sdev:"), 16, 32)
		watches = append(watches, Watch{fd, pid, set, earlier[fd], unix.Mkdev(uint32(device>>minorBits), uint32(device&(1<<minorBits-1))), inode})
		earlier[fd]++
	}
	return watches, err
}

// socketDevice is that of every socket's inode, or 0.
var socketDevice = sync.OnceValue(func() uint64 {
	var stat unix.Stat_t
	if fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
		_, _ = unix.Fstat(fd, &stat), unix.Close(fd)
	}
	return stat.Dev
})

// IsIn reports whether the watched file still has its number in the process's table.
func (w Watch) IsIn(table []OpenFile) bool {
	i, open := slices.BinarySearchFunc(table, w.Fd, func(file OpenFile, fd int) int { return cmp.Compare(file.Fd, fd) })
	// The kernel searches the whole set for each comparison. A socket is known by its inode, which no other open file has.
	if open && w.device == socketDevice() && w.inode == uint64(SocketOf(table[i].Name)) {
		return true
	}
	same, _ := w.Compare(w.Fd)
	return same
}

// Compare reports whether a descriptor is the file that the set watches under its number now. It fails with EBADF if the descriptor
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
