package files

import (
	"context"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/fingerprint"
)

const (
	// minBlocksPerWorker keeps small files on one goroutine.
	minBlocksPerWorker = 64
	maxCompareWorkers  = 8
)

var blockBuffers = sync.Pool{New: func() any { return new([blockSize]byte) }}

// findUnchanged reads the blocks of a large file on several cores, and reports for
// each whether the target has it. It returns nil for a small file.
//
// A file that was written to has to be read whole. The kernel keeps no record of
// where: a page's dirty bit goes with the next writeback, which anyone can cause.
func (h handle) findUnchanged(ctx context.Context, key fingerprint.Key, blocks []block) ([]bool, error) {
	workers := min(len(blocks)/minBlocksPerWorker, runtime.GOMAXPROCS(0), maxCompareWorkers)
	if workers < 2 {
		return nil, nil
	}
	// This waits for a write under way.
	if _, _, err := h.nextExtent(0, 1); err != nil {
		return nil, err
	}
	unchanged := make([]bool, len(blocks))
	group, ctx := errgroup.WithContext(ctx)
	for worker := range workers {
		group.Go(func() error {
			buf := blockBuffers.Get().(*[blockSize]byte)
			defer blockBuffers.Put(buf)
			for i := len(blocks) * worker / workers; i < len(blocks)*(worker+1)/workers && ctx.Err() == nil; i++ {
				data := buf[:blocks[i].end-blocks[i].offset]
				if err := h.readPadded(data, blocks[i].offset); err != nil {
					return err
				}
				unchanged[i] = key.Of(data) == blocks[i].hash
			}
			return ctx.Err()
		})
	}
	return unchanged, group.Wait()
}
