package simulation

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// timeoutSeconds is the PodMigration's. Some faults last longer.
	timeoutSeconds = 60
	// horizon is how long after the last fault began a migration has to end.
	horizon = time.Hour
	// maxSteps ends a schedule that spins while no time passes.
	maxSteps = 20_000
)

var epoch = time.Unix(1e9, 0)

// setting is what is migrated, and how.
type setting struct {
	strategy v1alpha1.Strategy
	engine   v1alpha1.Engine
	// owner is the kind of the pod's controller, if it has one. A Job's pod is not restarted.
	owner      string
	targetNode string
	// evicted means that something else is about to end the pod.
	evicted bool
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
	variant variant
	pool    *pool
	// saboteur, if set, adds faults to the schedule as it runs.
	saboteur *saboteur
	// log, if set, is told every step.
	log func(string)

	now, lastFault time.Duration
	// delay is that of the late or repeated message that is being sent.
	delay     time.Duration
	steps     int
	processes []*process
	// trail lists the steps so far.
	trail []point

	// crowds and fullDisks count the other migrations that this one has to wait for.
	crowds, fullDisks int

	api        api
	controller *process
	nodes      []*node
	// pods begins with the old one.
	pods []*pod

	history
	violations []violation
}

func (w *world) time() time.Time { return epoch.Add(w.now) }

func (w *world) old() *pod { return w.pods[0] }

// run returns when nothing more will happen, or a guarantee is broken.
func (w *world) run() {
	w.createCluster()
	w.startController()
	order := rand.NewPCG(w.order, 0)
	pending := slices.Clone(w.faults)
	var runnable []*process
	for w.violations == nil {
		if runnable = w.runnable(runnable[:0]); w.steps > maxSteps || len(runnable) == 0 && !w.passTime() {
			w.check(atEnd)
			break
		} else if len(runnable) == 0 {
			continue
		}
		turn := uint64(w.steps)
		if w.order != 0 {
			turn = order.Uint64()
		}
		p := runnable[turn%uint64(len(runnable))]
		if p.chores != nil {
			p.action = p.chore.name
		}
		w.trail = append(w.trail, p.point)
		if f, due := w.dueFault(p, pending); due {
			w.inject(f, p)
		} else {
			w.note(p.actor, p.action)
			p.run()
			w.steps++
		}
		w.check(always)
	}
	for _, p := range w.processes {
		p.kill()
	}
}

func (w *world) runnable(found []*process) []*process {
	w.processes = slices.DeleteFunc(w.processes, func(p *process) bool { return p.ended })
	for _, p := range w.processes {
		if p.runnable() {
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
	if next < end {
		w.now = next
	}
	return next < end
}

func (w *world) note(actor, action string) {
	if w.log == nil {
		return
	}
	if actor != "" {
		action = actor + ": " + action
	}
	w.log(fmt.Sprintf("%5.0fs  %s", w.now.Seconds(), action))
}
