// Package budget shares a node's disks and memory among its attempts, so that they pass neither
// its staging limit nor the thresholds at which its kubelet evicts pods.
package budget

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"syscall"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"drover.dev/drover/api/v1alpha1"
)

// Budget is one node's.
type Budget struct {
	node  string
	limit int64
	gauge Gauge

	mu sync.Mutex
	// held counts against the limit.
	held, heldByStandbys int64
	shares               map[*Share]struct{}
	// freed is closed, and replaced, when a share is released or needs less.
	freed chan struct{}
	// turn lines up those that wait to reserve.
	turn *semaphore.Weighted
}

// New takes a limit of zero as none.
func New(node string, limit int64, gauge Gauge) *Budget {
	return &Budget{
		node: node, limit: cmp.Or(limit, math.MaxInt64), gauge: gauge,
		shares: map[*Share]struct{}{}, freed: make(chan struct{}), turn: semaphore.NewWeighted(1),
	}
}

// Reserve sets room aside for an attempt that stages in dir, and counts bytes against the limit. While
// others hold the room it calls waiting, once, and waits its turn. What could never fit is refused.
func (b *Budget) Reserve(ctx context.Context, dir string, bytes int64, need Need, waiting func()) (*Share, error) {
	if bytes = max(bytes, 0); bytes > b.limit {
		return nil, v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "the pod needs %s, and the --staging-limit of %s is %s", size(bytes), b.node, size(b.limit))
	}
	waiting = sync.OnceFunc(waiting)
	if !b.turn.TryAcquire(1) {
		waiting()
		if err := b.turn.Acquire(ctx, 1); err != nil {
			return nil, err
		}
	}
	defer b.turn.Release(1)
	for {
		share, freed, err := b.open(dir, bytes, need)
		if freed == nil {
			return share, err
		}
		waiting()
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// open returns a channel to wait on instead, if others are in the way.
func (b *Budget) open(dir string, bytes int64, need Need) (share *Share, freed <-chan struct{}, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	need = Need{max(need.Staged, 0), max(need.Placed, 0), max(need.Memory, 0), need.Lasting}
	switch passes, lack := b.lack(need); {
	case lack != nil && !passes:
		return nil, nil, lack
	case b.limit-b.heldByStandbys < bytes:
		return nil, nil, v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "the pod needs %s, and standbys hold %s of the --staging-limit of %s, which is %s",
			size(bytes), size(b.heldByStandbys), b.node, size(b.limit))
	case lack != nil, b.limit-b.held < bytes:
		return nil, b.freed, nil
	}
	share = &Share{budget: b, dir: dir, need: need, held: bytes}
	b.shares[share] = struct{}{}
	b.hold(share, bytes)
	return share, nil, nil
}

// hold counts more bytes, or fewer, as a share's. It is called with b.mu held.
func (b *Budget) hold(share *Share, bytes int64) {
	if b.held += bytes; share.need.Lasting {
		b.heldByStandbys += bytes
	}
}

// wake has those that wait look again. It is called with b.mu held.
func (b *Budget) wake() {
	close(b.freed)
	b.freed = make(chan struct{})
}

// take takes between least and most bytes of the limit.
func (b *Budget) take(share *Share, least, most int64) (taken int64, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.limit-b.held < least {
		return 0, false
	}
	taken = min(most, b.limit-b.held)
	b.hold(share, taken)
	return taken, true
}

// NameFullDisk gives an error that comes from a full disk or quota the reason of a spent budget.
func NameFullDisk(node string, err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return v1alpha1.Problemf(v1alpha1.ReasonInsufficientSpace, "a disk of %s is full: %v", node, err)
	}
	return err
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
