package memory

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Categories of PAGEMAP_SCAN.
const (
	categoryRegistered = 1 << 0 // PAGE_IS_WPALLOWED
	categoryResident   = 1<<3 | 1<<4
)

// nextResident returns the first resident page from start on, or end. Reading pagemap costs as much for a page that was
// never touched as for any other, and MariaDB reserves 8 TiB. Before Linux 6.7, which cannot tell, it returns start.
func (p *process) nextResident(start, end uint64) uint64 {
	if first, err := p.firstOf(categoryResident, start, end); err == nil {
		return first
	}
	return start
}

// isRegistered reports whether a page's mapping is under asynchronous write-protection.
func (p *process) isRegistered(address uint64) bool {
	first, err := p.firstOf(categoryRegistered, address, address+pageSize)
	return err == nil && first == address
}

// firstOf returns the first page from start on that is in one of the categories, or end.
func (p *process) firstOf(categories, start, end uint64) (uint64, error) {
	const pagemapScan = 0xC0606610 // PAGEMAP_SCAN

	var found struct{ start, end, categories uint64 } // struct page_region

	scan := struct { // struct pm_scan_arg
		size, flags, start, end, walkEnd uint64
		regions                          unsafe.Pointer
		maxRegions, maxPages             uint64
		inverted, allOf, anyOf, returned uint64
	}{start: start, end: end, regions: unsafe.Pointer(&found), maxRegions: 1, maxPages: 1, anyOf: categories, returned: categories}
	scan.size = uint64(unsafe.Sizeof(scan))
	switch count, _, errno := unix.Syscall(unix.SYS_IOCTL, p.pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&scan))); {
	case errno != 0:
		return 0, errno
	case count == 0:
		return end, nil
	}
	return found.start, nil
}
