package pager

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

// prefetchBytes are read from the disk at once. Loading goes from high addresses to low ones,
// and so gains nothing from the kernel's readahead.
const prefetchBytes = 4 << 20

// prefetcher leaves the wait for the disk, which may be busy for seconds, to another goroutine. Once it has had to
// fetch, it stays a window ahead of the loading. Its one user still waits on a file system without RWF_NOWAIT, and for
// a read whose fetch did not bring it into the page cache.
type prefetcher struct {
	pages *os.File
	// fetched is closed when the read from the disk has ended. It is nil if none is known to be under way.
	fetched chan struct{}
	// start is the offset of the latest window, and missed the latest read that needed one.
	start   uint64
	missed  memory.Extent
	scratch []byte
}

// tryRead fills into with e if that is in the page cache. Otherwise it has it brought there.
func (p *prefetcher) tryRead(into []byte, e memory.Extent) (ok bool, err error) {
	select {
	case <-p.fetched:
		p.fetched = nil
	default:
	}
	idle := p.fetched == nil
	if !idle && e.Offset < p.start+prefetchBytes && e.Offset+e.Length > p.start {
		return false, nil
	}
	switch n, err := unix.Preadv2(int(p.pages.Fd()), [][]byte{into}, int64(e.Offset), unix.RWF_NOWAIT); {
	case n == len(into):
		if idle && p.start > 0 && e.Offset >= p.start && e.Offset < p.start+prefetchBytes {
			p.fetchUpTo(p.start)
		}
		return true, nil
	case errors.Is(err, unix.EOPNOTSUPP), idle && e == p.missed:
		return true, readStaged(p.pages, into, e)
	case idle:
		p.missed = e
		p.fetchUpTo(e.Offset + e.Length)
	}
	return false, nil
}

func (p *prefetcher) fetchUpTo(end uint64) {
	if p.scratch == nil {
		p.scratch = make([]byte, max(prefetchBytes, loadPages*pageSize))
	}
	window, fetched := p.scratch[:min(end, uint64(len(p.scratch)))], make(chan struct{})
	start := end - uint64(len(window))
	p.fetched, p.start = fetched, start
	go func() {
		defer close(fetched)
		_, _ = p.pages.ReadAt(window, int64(start)) // The read that follows reports a failure.
	}()
}

// readStaged waits for the disk if it has to.
func readStaged(pages *os.File, into []byte, e memory.Extent) error {
	if _, err := pages.ReadAt(into, int64(e.Offset)); err != nil {
		return fmt.Errorf("read staged memory: %w", err)
	}
	return nil
}
