package simulation

import (
	"fmt"
	"strings"
	"time"
)

// fault strikes when a process is about to do something for the nth time.
type fault struct {
	at   point
	nth  int
	kind *faultKind
	// node indexes the nodes, for the kinds that strike one.
	node  int
	lasts time.Duration
}

var durations = []time.Duration{0, 3 * time.Second, 20 * time.Second, 45 * time.Second, 200 * time.Second}

// faultKind is one thing that can go wrong.
type faultKind struct {
	// text tells it, with NODE and TIME filled in.
	text string
	// weight is how often it is chosen where it is possible.
	weight int
	// mishap, if set, is what becomes of the action at which it strikes.
	mishap mishap
	// strike returns false if there was nothing to strike.
	strike func(w *world, p *process, n *node, lasts time.Duration) bool
}

var faultKinds = []*faultKind{
	{text: "it fails", weight: 10, mishap: fails},
	{text: "it works but seems to fail", weight: 10, mishap: unanswered},
	{text: "it arrives TIME late", weight: 10, mishap: late},
	{text: "it arrives again after TIME", weight: 6, mishap: repeated},
	{"it stalls for TIME", 6, 0, func(w *world, p *process, _ *node, lasts time.Duration) bool {
		p.stalled = w.now + lasts
		return true
	}},
	{"the agent on NODE is killed, and is back after TIME", 9, 0, func(_ *world, _ *process, n *node, lasts time.Duration) bool {
		return n.crash(lasts, 0, true)
	}},
	{"the agent on NODE is killed with its guard, and is back after TIME", 7, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return n.crash(lasts, 0, false)
	}},
	{"the agent on NODE is killed, is back after TIME, and first lists an old PodMigration", 4, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return n.crash(lasts, 1+w.steps%4, true)
	}},
	{"the agent on NODE is stopped, and is back after TIME", 2, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		a := n.agent
		if a == nil || a.stopping {
			return false
		}
		w.agentRestarted = true
		a.beginStop(func() { n.crash(lasts, 0, true) })
		return true
	}},
	{"the controller is killed, and is back after TIME", 4, 0, func(w *world, _ *process, _ *node, lasts time.Duration) bool {
		if w.controller.dead {
			return false
		}
		w.controller.kill()
		w.after(lasts, "the controller starts", w.startController)
		return true
	}},
	{"the API server is down for TIME", 2, 0, func(w *world, _ *process, _ *node, lasts time.Duration) bool {
		return w.outage(&w.api.outages, lasts, "the API server is back")
	}},
	{"NODE cannot reach the API server for TIME", 3, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return w.outage(&n.apiCuts, lasts, "a node reaches the API server again")
	}},
	{"NODE cannot reach other nodes for TIME", 3, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return w.outage(&n.linkCuts, lasts, "a node reaches the others again")
	}},
	{"the agent's cache on NODE stands still for TIME", 4, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		if n.agent != nil {
			n.agent.watcher.stalled = w.now + lasts
		}
		return n.agent != nil
	}},
	{"other migrations take the staging space for TIME", 2, 0, func(w *world, _ *process, _ *node, lasts time.Duration) bool {
		return w.outage(&w.fullDisks, lasts, "space is free")
	}},
	{"the PodMigration is deleted", 3, 0, func(w *world, _ *process, _ *node, _ time.Duration) bool {
		if w.api.migration == nil || w.cancelled {
			return false
		}
		w.cancelled = true
		w.deleteMigration()
		return true
	}},
	{"the pod on NODE is deleted with a grace period of TIME", 3, 0, func(_ *world, _ *process, n *node, lasts time.Duration) bool {
		return n.harm(func(p *pod) bool { return !p.deleted() }, func(p *pod) { p.unwanted = true; p.delete(lasts) })
	}},
	{"the program on NODE exits or is killed", 3, 0, func(_ *world, _ *process, n *node, _ time.Duration) bool {
		return n.harm(func(p *pod) bool { return p.first().up() }, func(p *pod) { p.states[0] = exited })
	}},
	{"the second container on NODE exits or is killed", 2, 0, func(_ *world, _ *process, n *node, _ time.Duration) bool {
		return n.harm(func(p *pod) bool { return p.states[1].up() }, func(p *pod) { p.states[1] = exited })
	}},
	{"NODE loses power for TIME", 2, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return n.powerOff(lasts, "a node boots", func() { n.on, n.rebooted = true, true; n.restartAgent(0) })
	}},
	{"NODE is lost for good, and is tainted out-of-service after TIME", 3, 0, func(w *world, _ *process, n *node, lasts time.Duration) bool {
		return n.powerOff(lasts, "a node is tainted", func() { w.taint(n) })
	}},
}

func (n *node) crash(lasts time.Duration, staleness int, guarded bool) bool {
	a := n.agent
	if a == nil {
		return false
	}
	a.kill()
	n.noteCrash()
	if n.agentRestarted = true; guarded && !a.guard && len(n.journal) > 0 {
		n.startAgent(0)
		n.agent.guard = true
	}
	n.after(lasts, "an agent starts", func() { n.restartAgent(staleness) })
	return true
}

// restartAgent ends a guard wherever it is, as a successor does.
func (n *node) restartAgent(staleness int) {
	if n.agent != nil && n.agent.guard {
		n.agent.kill()
	}
	if n.on && n.agent == nil {
		n.startAgent(staleness)
	}
}

func (w *world) outage(count *int, lasts time.Duration, end string) bool {
	*count++
	w.after(lasts, end, func() { *count-- })
	return true
}

func (n *node) harm(exposed func(*pod) bool, harm func(*pod)) (found bool) {
	for _, p := range n.pods {
		if p.node == n && exposed(p) {
			p.harmed, found = true, true
			harm(p)
		}
	}
	return found
}

func (n *node) powerOff(lasts time.Duration, then string, do func()) bool {
	if !n.on {
		return false
	}
	n.notePowerOff()
	if n.on, n.agentRestarted = false, true; n.agent != nil {
		n.agent.kill()
	}
	for _, p := range n.processes {
		if p.node == n {
			p.ended.Store(true)
		}
	}
	n.harm(func(*pod) bool { return true }, func(p *pod) { p.sandbox = sandbox{} })
	n.after(lasts, then, do)
	return true
}

func (f fault) what() string {
	return strings.NewReplacer("NODE", nodeNames[f.node], "TIME", fmt.Sprintf("%.0f s", f.lasts.Seconds())).Replace(f.kind.text)
}

func (f fault) String() string {
	when := fmt.Sprintf("as %s is about to %s", f.at.actor, f.at.action)
	if f.at.actor == "" {
		when = "just before " + f.at.action
	}
	if f.nth > 1 {
		when += fmt.Sprintf(" (time %d)", f.nth)
	}
	return when + ", " + f.what()
}

// dueFault counts the point off the pending faults, and returns the one that strikes at it.
func (w *world) dueFault(p *process, pending []fault) (due fault, found bool) {
	if w.saboteur != nil {
		return w.saboteur.choose(w, p)
	}
	for i := range pending {
		if f := &pending[i]; f.at == p.point {
			if f.nth--; f.nth == 0 {
				due, found = *f, true
			}
		}
	}
	return due, found
}

// inject strikes. Unless the fault is the fate of its action, the process has not run.
func (w *world) inject(f fault, p *process) {
	w.struck++
	w.lastFault, w.trail[len(w.trail)-1].fault = w.now, "FAULT: "+f.what()
	if f.kind.mishap == 0 {
		w.disturbed = f.kind.strike(w, p, w.nodes[f.node], f.lasts) || w.disturbed
	} else if p.risks&f.kind.mishap != 0 {
		p.fate, w.delay, w.disturbed = f.kind.mishap, f.lasts, true
		p.chore.do()
		w.steps++
	}
}
