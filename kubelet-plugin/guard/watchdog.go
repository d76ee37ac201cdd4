package guard

import (
	"sync"
	"time"
)

// Grace is how long a step that was given up has to end. It is more than a dump takes to be killed.
const Grace = 25 * time.Second

// Step is something that a frozen pod waits for.
type Step struct {
	Name string
	// Limit is how long it may go without progress.
	Limit time.Duration
	// Progress, if set, returns a count that grows while the step gets on.
	Progress func() int64
	// GiveUp, if set, is called at the limit.
	GiveUp func()
}

// Watchdog knows whether a step is stuck: past its limit and the grace. A nil one watches nothing.
type Watchdog struct {
	// stuckAt holds, for each *Step that was given up, when it counts as stuck.
	stuckAt sync.Map
}

// Watch watches a step until done is called.
func (w *Watchdog) Watch(step Step) (done func()) {
	if w == nil {
		return func() {}
	}
	ended := make(chan struct{})
	go func() {
		if !step.stalls(ended) {
			return
		}
		w.stuckAt.Store(&step, time.Now().Add(Grace))
		defer w.stuckAt.Delete(&step)
		if step.GiveUp != nil {
			step.GiveUp()
		}
		<-ended
	}()
	return func() { close(ended) }
}

// stalls returns true at the limit, and false if the step ends first.
func (s Step) stalls(ended <-chan struct{}) bool {
	const looks = 10
	progress := func() int64 { return 0 }
	if s.Progress != nil {
		progress = s.Progress
	}
	last, tick := progress(), time.Tick(s.Limit/looks)
	for idle := 0; idle < looks; idle++ {
		select {
		case <-ended:
			return false
		case <-tick:
		}
		if now := progress(); now != last {
			last, idle = now, -1
		}
	}
	return true
}

// Stuck names a step that is stuck, if one is.
func (w *Watchdog) Stuck() (name string) {
	for step, at := range w.stuckAt.Range {
		if time.Now().After(at.(time.Time)) {
			return step.(*Step).Name
		}
	}
	return ""
}
