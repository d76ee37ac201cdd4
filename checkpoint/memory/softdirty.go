package memory

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/tracee"
)

// softDirty tracks by the kernel's soft-dirty bits.
type softDirty struct {
	// frames has those of each block at the last survey. mremap moves a whole page table without marking its pages,
	// and only their frames tell that they are not those that were there.
	frames map[uint64]uint64
}

// hasSoftDirty looks at a page that was just written, since a kernel without the bits accepts their clearing.
func hasSoftDirty() bool {
	page, err := unix.Mmap(-1, 0, int(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Munmap(page) }()
	page[0] = 1
	has, _ := proc.PageHas(os.Getpid(), uint64(uintptr(unsafe.Pointer(&page[0]))), proc.PageSoftDirty)
	return has
}

func (s *softDirty) survey(p *process, entries []byte, final bool) (all []residency, err error) {
	list := func() (err error) {
		all, err = p.scan(entries)
		earlier := s.frames
		s.frames = make(map[uint64]uint64, len(all))
		for i, found := range all {
			// A page that was discarded and then read is the zero page, which is not the process's own, and has no bit.
			all[i].unwritten, all[i].watched = found.own&^found.softDirty, found.own
			if s.frames[found.address] = found.frames; earlier[found.address] != found.frames {
				all[i].unwritten = 0
			}
		}
		return err
	}
	if final {
		err = list()
		return all, err
	}
	// A write between reading the bits and clearing them would be lost.
	err = tracee.Halt(p.pid, func(tracee.Halted) error {
		if err := list(); err != nil {
			return err
		}
		return os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", p.pid), []byte("4"), 0)
	})
	if err != nil {
		return blind{}.survey(p, entries, final)
	}
	return all, nil
}

func (*softDirty) close() {}
