package inspections

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestChecksQueueAndBeatOnlyWhileOneGetsOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, end := NewQueue(), make(chan struct{})
		var running, progress, queuedBeats atomic.Int64
		check := Job{
			DryRun: true, Progress: progress.Load,
			Inspect: func() error { running.Add(1); <-end; return nil },
			Beat: func(_ int32, queued bool) {
				if queued {
					queuedBeats.Add(1)
				}
			},
		}
		for range AtOnce + 1 {
			go func() { assert.NoError(t, q.Run(t.Context(), check)) }()
		}
		time.Sleep(time.Minute)
		require.EqualValues(t, AtOnce, running.Load())
		require.Zero(t, queuedBeats.Load(), "all are stuck")
		progress.Add(1)
		time.Sleep(time.Minute)
		require.Positive(t, queuedBeats.Load())

		require.NoError(t, q.Run(t.Context(), Job{Progress: progress.Load, Inspect: func() error { return nil }}), "a move waits for no check")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, q.Run(ctx, check), context.DeadlineExceeded)

		close(end)
		synctest.Wait()
		require.EqualValues(t, AtOnce+1, running.Load())
	})
}
