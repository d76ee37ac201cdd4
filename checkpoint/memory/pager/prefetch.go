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
const prefetchBytes = 2 << 20

// prefetcher leaves the wait for the disk, which may be busy for seconds, to another goroutine.
// Its one user still waits on a file system without RWF_NOWAIT, and for the read that follows a
// fetch if the fetch did not cover it.
type prefetcher struct {
	pages *os.File
	// fetched is closed when the read from the disk has ended. It is nil if none was begun.
	fetched chan struct{}
	scratch []byte
}

// tryRead fills into with e if that is in the page cache. Otherwise it has it brought there.
func (p *prefetcher) tryRead(into []byte, e memory.Extent) (ok bool, err error) {
	if p.fetched != nil {
		select {
		case <-p.fetched:
			p.fetched = nil
			return true, readStaged(p.pages, into, e)
		default:
			return false, nil
		}
	}
	switch n, err := unix.Preadv2(int(p.pages.Fd()), [][]byte{into}, int64(e.Offset), unix.RWF_NOWAIT); {
	case n == len(into):
		return true, nil
	case errors.Is(err, unix.EOPNOTSUPP):
		return true, readStaged(p.pages, into, e)
	}
	p.fetchUpTo(e.Offset + e.Length)
	return false, nil
}

func (p *prefetcher) fetchUpTo(end uint64) {
	if p.scratch == nil {
		p.scratch = make([]byte, max(prefetchBytes, loadPages*pageSize))
	}
	window, fetched := p.scratch[:min(end, uint64(len(p.scratch)))], make(chan struct{})
	p.fetched = fetched
	go func() {
		defer close(fetched)
		_, _ = p.pages.ReadAt(window, int64(end)-int64(len(window))) // The read that follows reports a failure.
	}()
}

// readStaged waits for the disk if it has to.
func readStaged(pages *os.File, into []byte, e memory.Extent) error {
	if _, err := pages.ReadAt(into, int64(e.Offset)); err != nil {
		return fmt.Errorf("read staged memory: %w", err)
	}
	return nil
}
