// Package heap keeps a program's memory close to what it really holds.
package heap

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// garbageBytes is how much may gather between two collections, or leastPercent of the live heap if that is more.
	garbageBytes = 48 << 20
	leastPercent = 20
	usualPercent = 100
)

// LimitGarbage keeps a large heap from doubling between collections, and leaves a small one as it is. Unlike a memory
// limit, it cannot make a program that holds much collect without end. GOGC turns it off.
func LimitGarbage() {
	if os.Getenv("GOGC") == "" {
		adjust(usualPercent)
	}
}

// adjust runs after each collection.
func adjust(current int) {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	next := percent(live[0].Value.Uint64())
	if next != current {
		debug.SetGCPercent(next) // This stops the world.
	}
	// An object with a pointer is never batched with others, which could keep it alive.
	runtime.AddCleanup(new(*int), adjust, next)
}

func percent(live uint64) int {
	return int(min(max(100*garbageBytes/max(live, 1), leastPercent), usualPercent))
}
