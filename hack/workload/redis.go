// Package workload is the Redis that the demo and the benchmark move, and the client that watches it.
package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gomodule/redigo/redis"
	"golang.org/x/sync/errgroup"
)

// Port is where Redis listens.
const Port = "6379"

const (
	// valueSize, with Redis's header, just fills one of its allocator's size classes.
	valueSize = 4080
	fillBatch = 256
	// patience is how long anything but a timed write may take.
	patience = 30 * time.Second
)

// Redis dials a Redis server, wherever it now runs.
type Redis func(context.Context) (net.Conn, error)

func (r Redis) connect(ctx context.Context, dialTimeout, replyTimeout time.Duration) (redis.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := r(ctx)
	if err != nil {
		return nil, err
	}
	return redis.NewConn(conn, replyTimeout, replyTimeout), nil
}

// await returns a connection as soon as the server takes one.
func (r Redis) await(ctx context.Context) (redis.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		conn, err := r.connect(ctx, time.Second, patience)
		if err == nil {
			return conn, nil
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("connect to Redis: %w", err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// Fill stores random values until Redis uses that much memory. Random bytes leave nothing to compress or skip.
func (r Redis) Fill(ctx context.Context, mebibytes int) error {
	conn, err := r.await(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	random, value := rand.NewChaCha8([32]byte{}), make([]byte, valueSize)
	for key := 0; ctx.Err() == nil; {
		used, err := info(conn, "memory", "used_memory")
		if err != nil {
			return err
		}
		if bytes, err := strconv.Atoi(used); err != nil || bytes >= mebibytes<<20 {
			return err
		}
		var pairs redis.Args
		for range fillBatch {
			_, _ = random.Read(value) // It never fails.
			pairs = append(pairs, "fill:"+strconv.Itoa(key), string(value))
			key++
		}
		if _, err := conn.Do("MSET", pairs...); err != nil {
			return fmt.Errorf("fill Redis: %w", err)
		}
	}
	return ctx.Err()
}

// Rewrite gives new values to one in a hundred of Fill's keys, evenly spread.
func (r Redis) Rewrite(ctx context.Context, keys int) error {
	conn, err := r.await(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	random, value := rand.NewChaCha8([32]byte{1}), make([]byte, valueSize)
	for key := 0; key < keys && err == nil; key += 100 {
		_, _ = random.Read(value)
		_, err = conn.Do("SET", "fill:"+strconv.Itoa(key), value)
	}
	return err
}

// SaveSlowly begins a BGSAVE that takes a millisecond for each key, and so outlasts a move.
func (r Redis) SaveSlowly(ctx context.Context) error {
	conn, err := r.await(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err = conn.Do("CONFIG", "SET", "rdb-key-save-delay", time.Millisecond.Microseconds()); err == nil {
		_, err = conn.Do("BGSAVE")
	}
	return err
}

// State is what shows that a Redis is the same one, with nothing lost.
type State struct {
	// RunID is drawn afresh whenever redis-server starts.
	RunID string
	// Keys counts the values that Fill stored.
	Keys int
	// Writes counts the writes of Watch that the server holds.
	Writes int
}

// State asks the server for its state.
func (r Redis) State(ctx context.Context) (State, error) {
	conn, err := r.await(ctx)
	if err != nil {
		return State{}, err
	}
	defer conn.Close()
	runID, infoErr := info(conn, "server", "run_id")
	keys, keysErr := redis.Int(conn.Do("DBSIZE"))
	writes, writesErr := redis.Int(conn.Do("SCARD", writesKey))
	if writes > 0 {
		keys--
	}
	return State{RunID: runID, Keys: keys, Writes: writes}, errors.Join(infoErr, keysErr, writesErr)
}

func info(conn redis.Conn, section, field string) (string, error) {
	text, err := redis.String(conn.Do("INFO", section))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(text) {
		if value, ok := strings.CutPrefix(line, field+":"); ok {
			return strings.TrimSpace(value), nil
		}
	}
	return "", fmt.Errorf("INFO %s has no %s", section, field)
}

// Throughput overwrites a thousand small keys from that many clients for that long, and returns the writes a second.
// The writes are pipelined. One at a time they would measure how fast the machine wakes an idle CPU.
func (r Redis) Throughput(ctx context.Context, clients int, duration time.Duration) (float64, error) {
	const keys, pipeline = 1000, 64
	var writes atomic.Int64
	var group errgroup.Group
	end := time.Now().Add(duration)
	for range clients {
		group.Go(func() error {
			conn, err := r.await(ctx)
			if err != nil {
				return err
			}
			defer conn.Close()
			if _, err = conn.Do("SELECT", 1); err != nil { // State counts the keys of database 0.
				return err
			}
			for err == nil && time.Now().Before(end) {
				for range pipeline {
					n := writes.Add(1)
					_ = conn.Send("SET", "load:"+strconv.FormatInt(n%keys, 10), n) // Do reports a failure.
				}
				_, err = redis.Strings(conn.Do(""))
			}
			return err
		})
	}
	err := group.Wait()
	return float64(writes.Load()) / duration.Seconds(), err
}
