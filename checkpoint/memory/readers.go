package memory

import (
	"cmp"
	"context"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// maxReaders is about as many as the memory bus can feed.
const maxReaders = 8

// Readers holds a buffer for each goroutine that reads memory.
type Readers [][]byte

// NewReaders returns as many as are of use on this machine.
func NewReaders(bufferBytes int) (r Readers) {
	for range min(runtime.GOMAXPROCS(0), maxReaders) {
		r = append(r, make([]byte, bufferBytes))
	}
	return r
}

// ForPass returns one while the processes run, and all for the final pass.
func (r Readers) ForPass(final bool) Readers {
	if final {
		return r
	}
	return r[:1]
}

// Each shares the numbers below count among the readers, until one fails.
func (r Readers) Each(ctx context.Context, count int, read func(i int, buffer []byte) error) error {
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for _, buffer := range r {
		group.Go(func() error {
			for i := int(next.Add(1)); i <= count; i = int(next.Add(1)) {
				if err := cmp.Or(context.Cause(ctx), read(i-1, buffer)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
