// Package inspections bounds how many pods a node's agent inspects at once.
package inspections

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// AtOnce is the number of checks that run together, and again of the preflights of real moves.
const AtOnce = 4

// beatInterval is longer than most inspections, which so report only their result.
const beatInterval = 2 * time.Second

// Queue has a lane for checks and one for moves, so that no number of checks delays an eviction.
type Queue struct{ checks, moves lane }

type lane struct {
	places *semaphore.Weighted
	// steps grows when an inspection gets on or ends.
	steps atomic.Int64
}

// NewQueue returns an empty one.
func NewQueue() *Queue {
	return &Queue{lane{places: semaphore.NewWeighted(AtOnce)}, lane{places: semaphore.NewWeighted(AtOnce)}}
}

// Job is one inspection.
type Job struct {
	DryRun  bool
	Inspect func() error
	// Progress changes while Inspect gets on.
	Progress func() int64
	// Beat is called every few seconds if the job has got on, or waits behind one that has. It is never running after Run.
	Beat func(count int32, queued bool)
}

// Run waits for the job's turn, in order of arrival, and then inspects.
func (q *Queue) Run(ctx context.Context, job Job) error {
	l := &q.moves
	if job.DryRun {
		l = &q.checks
	}
	var beats int32
	beat := func(queued bool) { beats++; job.Beat(beats, queued) }
	if !l.places.TryAcquire(1) {
		stop := watch(l.steps.Load, func() { beat(true) })
		err := l.places.Acquire(ctx, 1)
		if stop(); err != nil {
			return err
		}
	}
	defer watch(job.Progress, func() { l.steps.Add(1); beat(false) })()
	defer l.places.Release(1)
	defer l.steps.Add(1)
	return job.Inspect()
}

// watch calls changed after each interval in which the figure has, until stop returns.
func watch(figure func() int64, changed func()) (stop func()) {
	var watching sync.WaitGroup
	done, last := make(chan struct{}), figure()
	watching.Go(func() {
		for tick := time.Tick(beatInterval); ; {
			select {
			case <-done:
				return
			case <-tick:
			}
			if now := figure(); now != last {
				last = now
				changed()
			}
		}
	})
	return func() { close(done); watching.Wait() }
}
