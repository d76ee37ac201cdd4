package simulation

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// timeoutSeconds is the PodMigration's. Some faults last longer.
	timeoutSeconds = 60
	// horizon is how long after the last fault began a migration has to end.
	horizon = 20 * time.Minute
	// maxSteps ends a schedule that spins.
	maxSteps = 100_000
)

// setting is what is migrated, and how.
type setting struct {
	strategy v1alpha1.Strategy
	engine   v1alpha1.Engine
	// owner is the kind of the pod's controller, if it has one. A Job's pod is not restarted, and a
	// StatefulSet's moves sequentially.
	owner      string
	targetNode string
	containers int
	// evicted means that something else is about to end the pod.
	evicted bool
	store   v1alpha1.StoreMode
	// A standby is called for a move, unless its pod's node is doomed to be lost.
	standby v1alpha1.StandbyMode
	doomed  bool
}

// schedule fixes a run.
type schedule struct {
	setting
	// order seeds the choice among the processes that can run. With 0 they take turns.
	order  uint64
	faults []fault
}

// world is a cluster in which one PodMigration has just been created.
type world struct {
	schedule
	// saboteur, if set, adds faults to the schedule as it runs.
	saboteur *saboteur

	epoch          time.Time
	now, lastFault time.Duration
	// delay is that of the late or repeated message that is being sent.
	delay     time.Duration
	steps     int
	processes []*process
	programs  []*program
	// calls come from the product's goroutines, and wakings go to them.
	calls   chan *process
	wakings []func()
	// trail lists the steps so far.
	trail []step

	// fullDisks counts the other migrations that this one has to wait for.
	fullDisks int

	api        api
	controller *program
	nodes      []*node
	// pods begins with the old one.
	pods []*pod
	// dependentOwner owns the object that the old pod did at first, unless that has been collected.
	dependentOwner types.UID
	// bucket has the sealed snapshots, by ID.
	bucket map[string]passes

	history
	violations []violation
}

type step struct {
	point
	at time.Duration
	// fault is what happened there, if anything did.
	fault string
}

func (s step) String() string {
	return strings.TrimSpace(fmt.Sprintf("%8.2fs  %-22s %s  %s", s.at.Seconds(), s.actor, s.action, s.fault))
}

func (w *world) time() time.Time { return w.epoch.Add(w.now) }

func (w *world) old() *pod { return w.pods[0] }

// soon puts off whatever lets another goroutine run until the schedule's turn is over.
func (w *world) soon(wake func()) { w.wakings = append(w.wakings, wake) }

// run returns when nothing more will happen, or a guarantee is broken.
func (w *world) run(t *testing.T) *world {
	synctest.Test(t, func(*testing.T) {
		w.epoch, w.calls = time.Now(), make(chan *process, 1024)
		w.createCluster()
		w.startController()
		w.takeTurns()
		for _, p := range w.programs {
			p.kill()
		}
		w.settle(nil)
		time.Sleep(time.Hour) // Their timers run out.
	})
	return w
}

func (w *world) takeTurns() {
	order := rand.NewPCG(w.order, 0)
	pending := slices.Clone(w.faults)
	var runnable []*process
	for w.settle(nil); w.violations == nil; {
		if runnable = w.runnable(runnable[:0]); w.steps > maxSteps || len(runnable) == 0 && !w.passTime() {
			w.check(atEnd)
			return
		} else if len(runnable) == 0 {
			continue
		}
		turn := uint64(w.steps)
		if w.order != 0 {
			turn = order.Uint64()
		}
		p := runnable[turn%uint64(len(runnable))]
		p.action = p.chore.name
		w.trail = append(w.trail, step{point: p.point, at: w.now})
		if f, due := w.dueFault(p, pending); due {
			w.inject(f, p)
		} else {
			p.chore.do()
			w.steps++
		}
		w.check(always)
		w.settle(nil)
	}
}

// settle lets the product's goroutines run until each is blocked, and takes in their calls.
func (w *world) settle(calls []*process) {
	wakings := w.wakings
	w.wakings = nil
	for _, wake := range wakings {
		wake()
		synctest.Wait()
	}
	synctest.Wait()
	for len(w.calls) > 0 {
		calls = append(calls, <-w.calls)
	}
	// The order in which they came is Go's choice.
	slices.SortStableFunc(calls, func(a, b *process) int { return cmp.Or(cmp.Compare(a.actor, b.actor), cmp.Compare(a.action, b.action)) })
	w.processes, w.now = append(w.processes, calls...), time.Since(w.epoch)
}

func (w *world) runnable(found []*process) []*process {
	w.processes = slices.DeleteFunc(w.processes, func(p *process) bool { return p.ended.Load() || p.program != nil && p.program.dead })
	for _, p := range w.processes {
		if p.runnable(w.now) {
			found = append(found, p)
		}
	}
	return found
}

// passTime goes to the next moment at which something is due, if there is one.
func (w *world) passTime() bool {
	end := w.lastFault + horizon
	next := end
	for _, p := range w.processes {
		for _, due := range [...]time.Duration{p.alarm, p.stalled} {
			if due > w.now {
				next = min(next, due)
			}
		}
	}
	var calls []*process
	select {
	case call := <-w.calls:
		calls = append(calls, call)
	case <-time.After(next - w.now):
	}
	synctest.Wait()
	w.settle(calls)
	return w.now < end
}
