package simulation

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

// point is a place where the schedule chooses: just before somebody does something.
type point struct{ actor, action string }

// process is something that wants to act. Only the schedule's goroutine acts, while all others are blocked, so the
// product's goroutines may read the model freely and never write to it.
type process struct {
	point
	// program or node, if set, is what the process dies with.
	program *program
	node    *node
	// It cannot run while it is stalled. An alarm has it asked again.
	alarm, stalled time.Duration
	// risks is what can go wrong with the next action, and fate what does.
	risks, fate mishap

	chores func() chore
	chore  chore
	// ended is also set by a caller that has given up.
	ended atomic.Bool
}

// chore is a daemon's next action. It has none if the name is empty.
type chore struct {
	name string
	do   func()
}

// mishap is a set of ways in which a write, a request or a message goes wrong.
type mishap uint8

const (
	// fails means that it has no effect.
	fails mishap = 1 << iota
	// unanswered means that it takes effect, and seems to have failed.
	unanswered
	// late means that it takes effect some time after it seemed to have failed.
	late
	// repeated means that it works, and arrives once more later.
	repeated

	anyMishap = fails | unanswered | late | repeated
)

func (w *world) daemon(actor string, chores func() chore) *process {
	p := &process{point: point{actor: actor}, chores: chores}
	w.processes = append(w.processes, p)
	return p
}

func once(at point, do func(fate mishap)) *process {
	p := &process{point: at}
	only := chore{at.action, func() { p.ended.Store(true); do(p.fate) }}
	p.chores = func() chore { return only }
	return p
}

// after does something once, when the time has passed.
func (w *world) after(delay time.Duration, what string, do func()) *process {
	p := once(point{action: what}, func(mishap) { do() })
	p.stalled = w.now + delay
	w.processes = append(w.processes, p)
	return p
}

func (p *process) runnable(now time.Duration) bool {
	if now < p.stalled {
		return false
	}
	p.chore = p.chores()
	return p.chore.name != ""
}

// program is one run of an agent or of the controller.
type program struct {
	*world
	name string
	// node is nil for the controller.
	node     *node
	lifetime context.Context
	end      context.CancelFunc
	dead     bool
}

func (w *world) newProgram(name string, n *node) *program {
	p := &program{world: w, name: name, node: n}
	p.lifetime, p.end = context.WithCancel(log.IntoContext(context.Background(), logr.Discard()))
	w.programs = append(w.programs, p)
	return p
}

// start runs a part of the product, once the schedule's turn is over.
func (p *program) start(part func()) { p.soon(func() { go part() }) }

// kill lets the program's goroutines run to their ends. Nothing that they do has any effect.
func (p *program) kill() {
	p.dead = true
	p.soon(p.end)
}

var errMishap = errors.New("it went wrong")

// try has the schedule do something for one of the product's goroutines, and returns what that returned.
func (p *program) try(ctx context.Context, action string, risks mishap, do func(fate mishap) error) error {
	if err := cmp.Or(p.lifetime.Err(), ctx.Err()); err != nil {
		return err
	}
	answer := make(chan error, 1)
	call := once(point{p.name, action}, func(fate mishap) {
		err := do(fate)
		p.soon(func() { answer <- err })
	})
	call.program, call.node, call.risks = p, p.node, risks
	p.calls <- call
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
	case <-p.lifetime.Done():
	}
	call.ended.Store(true)
	return cmp.Or(ctx.Err(), p.lifetime.Err())
}

// do is try for a step on the program's own machine, which nothing interrupts.
func (p *program) do(action string, risks mishap, effect func() error) error {
	return p.try(p.lifetime, action, risks, func(fate mishap) error {
		if fate == fails {
			return errMishap
		}
		if err := effect(); err != nil || fate == 0 {
			return err
		}
		return errMishap
	})
}

// change is do for a step that cannot go wrong.
func (p *program) change(action string, effect func()) error {
	return p.do(action, 0, func() error { effect(); return nil })
}

// outageDelay is how long it takes to notice that the other side does not answer.
const outageDelay = 3 * time.Second

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}

// signal tells goroutines that something has changed.
type signal struct{ changed chan struct{} }

func newSignal() signal { return signal{make(chan struct{})} }

func (s *signal) raise(w *world) {
	old := s.changed
	s.changed = make(chan struct{})
	w.soon(func() { close(old) })
}
