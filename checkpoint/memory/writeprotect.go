package memory

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// From linux/userfaultfd.h. The ioctl numbers hold on amd64 and arm64.
const (
	uffdFlags = unix.O_CLOEXEC | unix.O_NONBLOCK | 1 // UFFD_USER_MODE_ONLY, which needs no privilege

	uffdAPI           = 0xaa
	featureAsync      = 1<<15 | 1<<13 // UFFD_FEATURE_WP_ASYNC and WP_UNPOPULATED
	registerModeWP    = 1 << 1
	protectModeWP     = 1 << 0
	ioctlAPI          = 0xc018aa3f
	ioctlRegister     = 0xc020aa00
	ioctlWriteProtect = 0xc018aa06
)

// writeProtection is a userfaultfd of another process's memory, which only this process holds. The
// kernel resolves its faults by itself, so the other never waits for this one, and is as it was once
// the descriptor closes.
type writeProtection struct{ fd int }

func hasWriteProtection() bool {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, uffdFlags, 0, 0)
	if errno != 0 {
		return false
	}
	w := writeProtection{int(fd)}
	defer w.close()
	return w.handshake() == nil
}

// attachWriteProtection has the process make the userfaultfd, since no other can.
func attachWriteProtection(pid int) (writeProtection, error) {
	w := writeProtection{-1}
	err := tracee.Halt(pid, func(process tracee.Halted) error {
		return process.Borrow(pid, func(g *tracee.Guest) error {
			theirs, err := g.Call(unix.SYS_USERFAULTFD, uffdFlags)
			if err != nil {
				return err
			}
			ours, err := proc.CopyDescriptor(pid, int(theirs))
			if err == nil {
				w.fd = ours
			}
			_, closeErr := g.Call(unix.SYS_CLOSE, theirs)
			return errors.Join(err, closeErr)
		})
	})
	if err == nil {
		err = w.handshake()
	}
	if err != nil && w.fd >= 0 {
		w.close()
	}
	return w, err
}

func (w writeProtection) handshake() error { return w.ioctl(ioctlAPI, uffdAPI, featureAsync, 0) }

func (w writeProtection) close() { _ = unix.Close(w.fd) }

func (w writeProtection) survey(p *process, entries []byte, final bool) ([]residency, error) {
	var unregistered uint64
	for i := range p.regions {
		r := &p.regions[i]
		// A mapping that is new, or that mremap has moved, is not registered. Before Linux 6.13 the
		// pages of a moved one still look protected.
		if r.followed = p.isRegistered(r.start); !r.followed && r.readable {
			unregistered += r.end - r.start
		}
	}
	if !final && unregistered >= smallestTracked {
		// If it fails, so does protecting.
		var added []region
		_ = tracee.Halt(p.pid, func(tracee.Halted) (err error) { added, err = w.register(p); return err })
		// One may have moved since p was read, and this survey would then leave it the marks that it has brought along.
		for _, r := range added {
			_ = w.ioctl(ioctlWriteProtect, r.start, r.end-r.start, 0)
		}
	}
	all, err := p.scan(entries)
	for i := range all {
		found := &all[i]
		found.unwritten, found.watched = found.protected, found.protected
		// Only resident pages are protected: the others would each need a page table entry.
		for first, count := range ((found.own | found.other) &^ found.protected).runs {
			if !final && w.ioctl(ioctlWriteProtect, found.address+first*pageSize, count*pageSize, protectModeWP) == nil {
				found.watched |= (1<<count - 1) << first
			}
		}
	}
	return all, err
}

// register takes the mappings of a halted process that lie where it had no followed region. It reads their bounds
// anew, since registering a part of one would divide it, and the program could then no longer mremap it.
func (w writeProtection) register(p *process) (added []region, err error) {
	now, err := regionsOf(p.pid)
	earlier := p.regions
	for _, r := range now {
		for len(earlier) > 0 && earlier[0].end <= r.start {
			earlier = earlier[1:]
		}
		followed := false
		for i := 0; i < len(earlier) && earlier[i].start < r.end; i++ {
			followed = followed || earlier[i].followed
		}
		// Not every kind of mapping can be.
		if r.readable && !followed && w.ioctl(ioctlRegister, r.start, r.end-r.start, registerModeWP) == nil {
			added = append(added, r)
		}
	}
	return added, err
}

// ioctl suits the requests whose argument is three numbers, and at most one more as a result.
func (w writeProtection) ioctl(request uintptr, a, b, c uint64) error {
	arg := [4]uint64{a, b, c}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(w.fd), request, uintptr(unsafe.Pointer(&arg))); errno != 0 {
		return errno
	}
	return nil
}
