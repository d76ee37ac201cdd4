// Package heap keeps a program's memory close to what it really holds.
package heap

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"
)

const (
	// garbageBytes is how much may gather between two collections, or leastPercent of the live heap if that is more.
	garbageBytes = 48 << 20
	leastPercent = 20
	usualPercent = 100
	// postponedBytes takes the place of garbageBytes after Postpone.
	postponedBytes = 64 << 20
)

// UsualPause is a time for Postpone that covers all but the longest.
const UsualPause = 3 * time.Second

// pace is the collector's.
var pace struct {
	sync.Mutex
	// postponement is nil unless Postpone holds, and after is the percentage that follows it.
	postponement *time.Timer
	after        int
}

// LimitGarbage keeps a large heap from doubling between collections, and leaves a small one as it is. Unlike a memory
// limit, it cannot make a program that holds much collect without end. GOGC turns it off.
func LimitGarbage() {
	if os.Getenv("GOGC") == "" {
		adjust(usualPercent)
	}
}

// adjust runs after each collection.
func adjust(current int) {
	pace.Lock()
	defer pace.Unlock()
	next := percent(liveBytes())
	if pace.postponement != nil {
		pace.after = next
	} else if next != current {
		debug.SetGCPercent(next) // This stops the world.
	}
	// An object with a pointer is never batched with others, which could keep it alive.
	runtime.AddCleanup(new(*int), adjust, next)
}

// Postpone lets more garbage gather for a while, so that no collection takes a core from a pause.
func Postpone(while time.Duration) {
	const leastGoal = 4 << 20 // The runtime reckons with no smaller heap.
	pace.Lock()
	defer pace.Unlock()
	if pace.postponement != nil {
		pace.postponement.Reset(while)
		return
	}
	pace.after = debug.SetGCPercent(max(int(100*postponedBytes/max(liveBytes(), leastGoal)), leastPercent))
	pace.postponement = time.AfterFunc(while, func() {
		pace.Lock()
		defer pace.Unlock()
		debug.SetGCPercent(pace.after)
		pace.postponement = nil
	})
}

func liveBytes() uint64 {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	return live[0].Value.Uint64()
}

func percent(live uint64) int {
	return int(min(max(100*garbageBytes/max(live, 1), leastPercent), usualPercent))
}
