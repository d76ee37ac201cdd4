package memory

import (
	"encoding/binary"
	"os"
	"strconv"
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
func IsGuard(pid int, address uint64) bool { return pageHas(strconv.Itoa(pid), address, pageGuard) }

// pageHas reports whether a page's entry has a bit. The process is named as in /proc.
func pageHas(process string, address, bit uint64) bool {
	pagemap, err := os.Open("/proc/" + process + "/pagemap")
	if err != nil {
		return false
	}
	defer func() { _ = pagemap.Close() }()
	entry := make([]byte, entrySize)
	_, err = pagemap.ReadAt(entry, int64(address/pageSize*entrySize))
	return err == nil && binary.NativeEndian.Uint64(entry)&bit != 0
}
