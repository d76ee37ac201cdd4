package faults

import (
	"flag"
	"testing"
	"time"

	"drover.dev/drover/checkpoint/memory"
	. "drover.dev/drover/test/harness"
)

var (
	churnMoves = flag.Int("churn-moves", 200, "how many moves TestChurnOverManyMoves makes in all")
	churnPods  = flag.Int("churn-pods", 4, "how many pods share them; -parallel limits how many run at once")
)

func TestChurnOverManyMoves(t *testing.T) {
	// Looking more often would take the API server a fifth of the machine.
	usual := PollInterval
	PollInterval = 500 * time.Millisecond
	t.Cleanup(func() { PollInterval = usual })
	ChurnRoundTheNodes(t, *churnPods, *churnMoves)
}

func TestChurnWithHashing(t *testing.T) { ChurnWithTracking(t, memory.Hashing) }
