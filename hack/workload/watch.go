package workload

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gomodule/redigo/redis"
	"golang.org/x/sync/errgroup"
)

const (
	writesKey     = "writes"
	writeInterval = 2 * time.Millisecond
	dialTimeout   = 20 * time.Millisecond
	replyTimeout  = 50 * time.Millisecond
	// The client writes this many times before a move begins, and after it is said to be over.
	writesBefore, writesAfter = 100, 500
)

// Observation is what a client saw of a move.
type Observation struct {
	Before, After State
	// Acknowledged counts the writes that the server confirmed.
	Acknowledged int
	// Pause is the longest time between two acknowledged writes.
	Pause time.Duration
	// Recovery is the rate of writes just after that pause, as a share of the rate before the move.
	Recovery float64
}

// Check fails unless the same server still holds all that it was given.
func (o Observation) Check() error {
	switch {
	case o.After.RunID != o.Before.RunID:
		return fmt.Errorf("the server started afresh: its run_id was %s and is %s", o.Before.RunID, o.After.RunID)
	case o.After.Keys != o.Before.Keys:
		return fmt.Errorf("the server had %d keys and has %d", o.Before.Keys, o.After.Keys)
	case o.After.Writes != o.Acknowledged:
		return fmt.Errorf("the server acknowledged %d writes and holds %d", o.Acknowledged, o.After.Writes)
	}
	return nil
}

// Watch writes steadily to a server that has not been watched before, while move runs.
func (r Redis) Watch(ctx context.Context, move func(context.Context) error) (Observation, error) {
	before, err := r.State(ctx)
	if err != nil {
		return Observation{}, err
	}
	w := &writer{server: r}
	defer w.disconnect()
	if err := w.write(ctx, writesBefore); err != nil {
		return Observation{}, err
	}
	moved := make(chan struct{})
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		defer close(moved)
		return move(groupCtx)
	})
	group.Go(func() error {
		for {
			select {
			case <-moved:
				return w.write(groupCtx, writesAfter)
			default:
				// While the move lasts, no pause is too long.
				_ = w.attempt(groupCtx)
			}
		}
	})
	if err := group.Wait(); err != nil {
		return Observation{}, err
	}
	after, err := r.State(ctx)
	return Observation{Before: before, After: after, Acknowledged: w.acknowledged, Pause: w.pause, Recovery: w.recovery()}, err
}

// writer adds 0, 1, 2 and so on to a set, and repeats each number until it is acknowledged. After
// an acknowledgement, the set therefore has exactly that many members unless one was lost.
type writer struct {
	server Redis
	conn   redis.Conn

	acknowledged         int
	lastAttempt, lastAck time.Time
	pause                time.Duration
	// acks holds the time of each acknowledgement, and resumed the index of the one that ended the pause.
	acks    []time.Time
	resumed int
}

// recovery compares the time for as many writes as came before the move.
func (w *writer) recovery() float64 {
	after := w.acks[w.resumed:min(w.resumed+writesBefore, len(w.acks))]
	if len(after) < 2 {
		return 0
	}
	return w.acks[len(after)-1].Sub(w.acks[0]).Seconds() / after[len(after)-1].Sub(after[0]).Seconds()
}

// write returns after count more acknowledgements.
func (w *writer) write(ctx context.Context, count int) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for goal := w.acknowledged + count; w.acknowledged < goal; {
		if err := w.attempt(ctx); ctx.Err() != nil {
			return fmt.Errorf("write to Redis: %w", errors.Join(err, ctx.Err()))
		}
	}
	return nil
}

// attempt tries one write. A move may reset or strand a connection, so any failure drops it.
func (w *writer) attempt(ctx context.Context) (err error) {
	time.Sleep(time.Until(w.lastAttempt.Add(writeInterval)))
	w.lastAttempt = time.Now()
	if w.conn == nil {
		if w.conn, err = w.server.connect(ctx, dialTimeout, replyTimeout); err != nil {
			return err
		}
	}
	if _, err := w.conn.Do("SADD", writesKey, w.acknowledged); err != nil {
		w.disconnect()
		return err
	}
	now := time.Now()
	if gap := now.Sub(w.lastAck); w.acknowledged > 0 && gap > w.pause {
		w.pause, w.resumed = gap, len(w.acks)
	}
	w.acks = append(w.acks, now)
	w.acknowledged++
	w.lastAck = now
	return nil
}

func (w *writer) disconnect() {
	if w.conn != nil {
		_ = w.conn.Close()
		w.conn = nil
	}
}
