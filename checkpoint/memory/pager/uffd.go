package pager

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/userfaultfd.h. The ioctl numbers hold on amd64 and arm64.
const (
	ioctlWake     = 0x8010aa02
	ioctlCopy     = 0xc028aa03
	ioctlZeropage = 0xc020aa04

	eventPagefault = 0x12
	eventFork      = 0x13
	eventRemap     = 0x14
	eventRemove    = 0x15
	eventUnmap     = 0x16
)

// message is struct uffd_msg. Its arguments are flags and address for a fault,
// a descriptor for a fork, from, to and length for a remap, and start and end
// for the rest.
type message struct {
	event uint8
	_     [7]byte
	args  [3]uint64
}

// userfaultfd controls the missing pages of one address space. Once it is
// closed they read as zeros.
type userfaultfd int

// read returns false if there is no message.
func (u userfaultfd) read() (message, bool, error) {
	var m message
	_, err := unix.Read(int(u), unsafe.Slice((*byte)(unsafe.Pointer(&m)), unsafe.Sizeof(m)))
	if err == unix.EAGAIN || err == unix.EINTR {
		return m, false, nil
	}
	return m, err == nil, err
}

func (u userfaultfd) hasMessage() bool {
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(u), Events: unix.POLLIN}}, 0)
	return ready > 0
}

// copy places pages, wakes the threads that wait for them, and returns how many
// bytes it placed. The kernel is given the address of pages as a number, so they
// must lie outside the Go heap.
func (u userfaultfd) copy(address uint64, pages []byte) (uint64, unix.Errno) {
	arg := struct {
		dst, src, length, mode uint64
		done                   int64
	}{dst: address, src: uint64(uintptr(unsafe.Pointer(&pages[0]))), length: uint64(len(pages))}
	errno := u.ioctl(ioctlCopy, unsafe.Pointer(&arg))
	return uint64(max(arg.done, 0)), errno
}

// unreadable is the address of a page that cannot be read.
var unreadable = sync.OnceValue(func() uint64 {
	page, _ := unix.MmapPtr(-1, 0, nil, uintptr(pageSize), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return uint64(uintptr(page))
})

// probe asks for a copy that cannot succeed. It returns EAGAIN while a change of the mappings has
// begun whose event is unread, or whose thread has not woken since; ESRCH if the address space is
// gone; ENOENT if the page is in no registered mapping; and otherwise EFAULT or EEXIST.
func (u userfaultfd) probe(address uint64) unix.Errno {
	arg := [5]uint64{address, unreadable(), pageSize}
	return u.ioctl(ioctlCopy, unsafe.Pointer(&arg))
}

// anyAddress is one that every process may map.
const anyAddress = 1 << 30

func (u userfaultfd) close() { _ = unix.Close(int(u)) }

func (u userfaultfd) zero(address uint64) unix.Errno {
	arg := [4]uint64{address, pageSize}
	return u.ioctl(ioctlZeropage, unsafe.Pointer(&arg))
}

// wake makes the threads that wait for a page try again.
func (u userfaultfd) wake(address uint64) {
	arg := [2]uint64{address, pageSize}
	_ = u.ioctl(ioctlWake, unsafe.Pointer(&arg))
}

func (u userfaultfd) ioctl(request uintptr, arg unsafe.Pointer) unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(u), request, uintptr(arg))
	return errno
}
