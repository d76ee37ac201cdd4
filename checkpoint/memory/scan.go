package memory

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// entrySize is that of a page in /proc/PID/pagemap.
const entrySize = 8

// Categories of PAGEMAP_SCAN, which came with Linux 6.7.
const (
	categoryRegistered = 1 << 0 // PAGE_IS_WPALLOWED
	categoryWritten    = 1 << 1
	categorySwapped    = 1 << 4
	categoryResident   = 1<<3 | categorySwapped
)

// scanner gathers a process's resident pages into blocks.
type scanner struct {
	*process
	entries []byte
	found   []residency
}

// scan lists the blocks that have resident pages. entries is scratch space, whose length is a multiple of a block's entries.
func (p *process) scan(entries []byte) ([]residency, error) {
	s := scanner{process: p, entries: entries}
	for _, r := range p.regions {
		read := s.readEntries
		if p.alone && r.followed && r.readable {
			read = s.readRuns
		}
		if err := read(r); err != nil {
			return nil, err
		}
	}
	// PAGEMAP_SCAN finds a process that has ended empty, where a read fails.
	_, err := p.pagemap.ReadAt(entries[:entrySize], 0)
	return s.found, err
}

// at returns the block of a page, and the page's number in it. Addresses must rise.
func (s *scanner) at(address uint64) (block *residency, page uint64) {
	if len(s.found) == 0 || s.found[len(s.found)-1].address != blockOf(address) {
		s.found = append(s.found, residency{address: blockOf(address)})
	}
	return &s.found[len(s.found)-1], address % blockSize / pageSize
}

func (s *scanner) readEntries(r region) error {
	span := uint64(len(s.entries)) / entrySize * pageSize
	for address := r.start; address < r.end; {
		// An entry costs as much for a page that was never touched as for any other, and MariaDB reserves 8 TiB.
		if r.end-address > span {
			if next, err := s.runs(pageQuery{start: address, end: r.end, anyOf: categoryResident, maxPages: 1}, make([]pageRun, 1)); len(next) > 0 {
				address = next[0].start
			} else if err == nil {
				break
			}
		}
		batch := s.entries[:(min(r.end, blockOf(address)+span)-address)/pageSize*entrySize]
		if _, err := s.pagemap.ReadAt(batch, int64(address/pageSize*entrySize)); err != nil {
			return err
		}
		for ; len(batch) > 0; address, batch = address+pageSize, batch[entrySize:] {
			if entry := binary.NativeEndian.Uint64(batch); entry&(proc.PagePresent|proc.PageSwapped) != 0 && entry&proc.PageGuard == 0 {
				s.noteEntry(r, address, entry)
			}
		}
	}
	return nil
}

func (s *scanner) noteEntry(r region, address, entry uint64) {
	block, page := s.at(address)
	bit := pageSet(1) << page
	if r.readable && entry&proc.PageExclusive != 0 {
		block.own |= bit
	} else {
		block.other |= bit
	}
	if r.followed && entry&proc.PageProtected != 0 {
		block.protected |= bit
	}
	if entry&proc.PageSoftDirty != 0 {
		block.softDirty |= bit
	}
	const frameBits, oddMultiplier = 1<<55 - 1, 0x9e3779b97f4a7c15
	block.frames = (block.frames + entry&frameBits) * oddMultiplier
}

// readRuns is several times as fast as readEntries, since the kernel need not find out who else maps each page.
func (s *scanner) readRuns(r region) error {
	room := make([]pageRun, 256)
	for query := (pageQuery{start: r.start, end: r.end, anyOf: categoryResident, returned: categoryResident | categoryWritten}); query.start < r.end; {
		runs, err := s.runs(query, room)
		if len(runs) == 0 {
			return err
		}
		for _, run := range runs {
			if run.categories&categorySwapped == 0 {
				s.noteRun(run)
			} else if err := s.readEntries(region{start: run.start, end: run.end, followed: true}); err != nil { // Guards look swapped.
				return err
			}
			query.start = run.end
		}
	}
	return nil
}

func (s *scanner) noteRun(run pageRun) {
	for address := run.start; address < run.end; address = blockOf(address) + blockSize {
		block, first := s.at(address)
		count := min(pagesPerBlock-first, (run.end-address)/pageSize)
		pages := pageSet(1<<count-1) << first
		if block.own |= pages; run.categories&categoryWritten == 0 {
			block.protected |= pages
		}
	}
}

// isRegistered reports whether a page's mapping is under asynchronous write-protection.
func (p *process) isRegistered(address uint64) bool {
	runs, _ := p.runs(pageQuery{start: address, end: address + pageSize, anyOf: categoryRegistered}, make([]pageRun, 1))
	return len(runs) > 0
}

// pageQuery is struct pm_scan_arg.
type pageQuery struct {
	size, _, start, end, _ uint64
	runs                   *pageRun
	maxRuns, maxPages      uint64
	_, _, anyOf, returned  uint64
}

// pageRun is struct page_region.
type pageRun struct{ start, end, categories uint64 }

// runs returns the first runs of pages that match, in room.
func (p *process) runs(query pageQuery, room []pageRun) ([]pageRun, error) {
	const pagemapScan = 0xC0606610 // PAGEMAP_SCAN
	query.size, query.runs, query.maxRuns = uint64(unsafe.Sizeof(query)), &room[0], uint64(len(room))
	count, _, errno := unix.Syscall(unix.SYS_IOCTL, p.pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&query)))
	if errno != 0 {
		return nil, errno
	}
	return room[:count], nil
}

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
