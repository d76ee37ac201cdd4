package machine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/selftest"
)

// Prover runs the self-test, and remembers what it found.
type Prover struct {
	Dir string
	// Only, if set, is the only way to find written pages that it tries.
	Only memory.Tracking

	// running keeps tests apart, since their containers have fixed names.
	running sync.Mutex
	proof   atomic.Pointer[selftest.Result]
	// retimed means that a move has timed the test again.
	retimed atomic.Bool
}

// Prove tests the node. Captures go by the latest result.
func (p *Prover) Prove(ctx context.Context) (selftest.Result, error) {
	proof, err := p.test(ctx)
	if err == nil {
		err = p.testFixups(ctx)
	}
	if err != nil {
		return proof, err
	}
	// The first move met cold caches.
	if warm, err := p.test(ctx); err == nil {
		proof.Pause = min(proof.Pause, warm.Pause)
	}
	p.proof.Store(&proof)
	return proof, nil
}

// pause returns the self-test's, as it is now if anew is set. The first move times it again in any case,
// since an agent starts when its node is at its busiest.
func (p *Prover) pause(ctx context.Context, anew bool) time.Duration {
	proof := p.proven()
	if p.retimed.Swap(true) && !anew {
		return proof.Pause
	}
	fresh, err := p.test(ctx)
	if err != nil {
		return proof.Pause
	}
	if fresh.Pause < proof.Pause {
		proof.Pause = fresh.Pause
		p.proof.Store(&proof)
	}
	if anew {
		return fresh.Pause
	}
	return proof.Pause
}

func (p *Prover) testFixups(ctx context.Context) error {
	p.running.Lock()
	defer p.running.Unlock()
	return selftest.ProveFixups(ctx, p.Dir)
}

func (p *Prover) test(ctx context.Context) (selftest.Result, error) {
	p.running.Lock()
	defer p.running.Unlock()
	ways := memory.Trackings()
	if p.Only != "" {
		ways = []memory.Tracking{p.Only}
	}
	return selftest.Prove(ctx, p.Dir, ways)
}

// proven returns what the self-test found. Until it has passed, that is hashing and no known pause.
func (p *Prover) proven() selftest.Result {
	if result := p.proof.Load(); result != nil {
		return *result
	}
	return selftest.Result{Tracking: memory.Hashing}
}
