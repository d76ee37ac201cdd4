package memory

import (
	"encoding/binary"
	"fmt"
	"os"
)

// Resident lists the private anonymous pages that a frozen process has, in rising order. The offsets mean nothing.
func Resident(pid int) ([]Extent, error) {
	p, err := openProcess(pid)
	if err != nil {
		return nil, err
	}
	defer p.close()
	var all []Extent
	blocks, err := p.scan(make([]byte, 16<<10))
	for _, found := range blocks {
		for first, count := range (found.own | found.other).runs {
			all = append(all, Extent{Address: found.address + first*pageSize, Length: count * pageSize})
		}
	}
	return all, err
}

// IsGuard reports whether a process has made a page a guard with madvise.
func IsGuard(pid int, address uint64) bool {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return false
	}
	defer func() { _ = pagemap.Close() }()
	entry := make([]byte, entrySize)
	_, err = pagemap.ReadAt(entry, int64(address/pageSize*entrySize))
	return err == nil && binary.NativeEndian.Uint64(entry)&pageGuard != 0
}
