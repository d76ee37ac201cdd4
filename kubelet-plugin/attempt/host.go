package attempt

import (
	"context"
	"math"

	"golang.org/x/sync/semaphore"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/guard"
)

// Journal keeps the durable state of attempts.
type Journal interface {
	// Put returns once the record is on disk. After an error it may or may not be.
	Put(journal.Record) error
	Delete(journal.Key) error
}

// End is how an attempt has ended on this node.
type End struct {
	Handle
	Pod       journal.Pod
	State     string
	Problem   *v1alpha1.Problem
	SentBytes int64
}

// Host is the agent, as its attempts know it.
type Host struct {
	Node    string
	Journal Journal
	// Watchdog may be nil.
	Watchdog *guard.Watchdog
	// Stopping ends when the agent is told to stop.
	Stopping context.Context
	// Ended is told once of each attempt, before its clean-up.
	Ended func(context.Context, End)
	// Busy is held shared by each attempt that has its pod in hand. An agent that stops waits for it.
	Busy Lock
}

// Restarted is why an attempt is undone that its agent has left.
func (h Host) Restarted() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonAgentRestarted, "the agent on %s was stopped or restarted", h.Node)
}

// Lock is a sync.RWMutex that may be held across I/O. Its waiters block on channels, which testing/synctest can see.
type Lock struct{ shares *semaphore.Weighted }

const allShares = math.MaxInt32

// NewLock returns an open one.
func NewLock() Lock { return Lock{semaphore.NewWeighted(allShares)} }

// Take takes it alone.
func (l Lock) Take() (release func()) { return l.take(allShares) }

// Share takes it beside others that share it.
func (l Lock) Share() (release func()) { return l.take(1) }

func (l Lock) take(shares int64) func() {
	_ = l.shares.Acquire(context.Background(), shares) // Only its context could make it fail.
	return func() { l.shares.Release(shares) }
}
