package connections

import (
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/kubelet-plugin/attempt"
)

// pinLifetime frees a pod whose peer's agent has died in the middle of a move.
const pinLifetime = time.Minute

// turns keeps the two pods of a connection from being paused at once, when each would be switched
// to the address that the other is leaving.
type turns struct {
	mu      sync.Mutex
	pausing map[string]bool
	pins    map[pin]time.Time
}

// pin says that a migration is about to switch ends in a pod. A sequential move
// does so in a later attempt than the one that found them.
type pin struct {
	pod string
	by  types.UID
}

// take begins a pod's turn, unless it is pinned. With force it does so anyway.
func (t *turns) take(pod string, force bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.pins, func(_ pin, since time.Time) bool { return time.Since(since) > pinLifetime })
	for p := range t.pins {
		if p.pod == pod && !force {
			return false
		}
	}
	t.pausing[pod] = true
	return true
}

func (t *turns) yield(pod string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.pausing, pod)
}

// pin fails during the pod's own turn.
func (t *turns) pin(pod string, by attempt.ID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pausing[pod] {
		return false
	}
	t.pins[pin{pod, by.UID}] = time.Now()
	return true
}

func (t *turns) unpin(by attempt.ID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.pins, func(p pin, _ time.Time) bool { return p.by == by.UID })
}
