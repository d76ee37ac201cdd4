package pager

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/memory"
)

const (
	// mostHands leaves a large node's other CPUs to its pods.
	mostHands = 4
	// leastPieces are enough to be worth waking a thread, and mostPieces take about ten milliseconds.
	leastPieces, mostPieces = 8, 128
	// crewRest is for how long a fault or a failure leaves the loading to one thread.
	crewRest = 2 * time.Millisecond
)

// crew loads on several CPUs while no thread waits for a page. It handles no failure: what it could not place is
// still lacking. No event may be read while it works.
type crew struct {
	// buffers has one for each hand, from the first use on.
	buffers   []byte
	restUntil time.Time
}

func (c *crew) rest() { c.restUntil = time.Now().Add(crewRest) }

func (c *crew) close() { _ = unix.Munmap(c.buffers) }

// load takes the last of what is lacking, and reports whether it has placed any. It stops at the first message.
func (c *crew) load(uffd userfaultfd, pages int, lacking *memory.Extents) bool {
	hands, pieceBytes := min(runtime.GOMAXPROCS(0), mostHands), loadPages*pageSize
	if hands < 2 || time.Now().Before(c.restUntil) {
		return false
	}
	pieces := lastPieces(*lacking)
	if c.buffers == nil && pieces != nil {
		c.buffers, _ = newBuffer(mostHands * pieceBytes)
	}
	if pieces == nil || c.buffers == nil {
		return false
	}
	placed := make([]uint64, len(pieces))
	var taken atomic.Int64
	work := func(hand int) {
		for i := taken.Add(1) - 1; i < int64(len(pieces)) && !uffd.hasMessage(); i = taken.Add(1) - 1 {
			buffer := c.buffers[uint64(hand)*pieceBytes:][:pieces[i].Length]
			if n, _ := unix.Preadv2(pages, [][]byte{buffer}, int64(pieces[i].Offset), unix.RWF_NOWAIT); n == len(buffer) {
				placed[i], _ = uffd.copy(pieces[i].Address, buffer)
			}
		}
	}
	var working sync.WaitGroup
	for hand := 1; hand < hands; hand++ {
		working.Go(func() { work(hand) })
	}
	work(0)
	working.Wait()
	for i, piece := range pieces {
		if placed[i] > 0 {
			lacking.Cut(piece.Address, piece.Address+placed[i])
		}
		if placed[i] < piece.Length {
			c.rest()
		}
	}
	return slices.Max(placed) > 0
}

// lastPieces returns some of at most loadPages each, from the highest address down, or nil if there are too few.
func lastPieces(lacking memory.Extents) (pieces []memory.Extent) {
	for _, e := range slices.Backward(lacking) {
		for end := e.End(); end > e.Address; end = pieces[len(pieces)-1].Address {
			if pieces = append(pieces, e.Clip(end-min(end-e.Address, loadPages*pageSize), end)); len(pieces) == mostPieces {
				return pieces
			}
		}
	}
	if len(pieces) < leastPieces {
		return nil
	}
	return pieces
}
