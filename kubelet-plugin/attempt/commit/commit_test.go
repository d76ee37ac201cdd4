package commit

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// These tests visit every state that two agents can reach, with crashes between
// any two actions and with messages that are lost, late or repeated.

// pending is the actions of the last step that are not done yet.
type pending string

func pendingOf(actions []Action) pending {
	var encoded []byte
	for _, action := range actions {
		encoded = append(encoded, byte(action))
	}
	return pending(encoded)
}

type copyState int

const (
	absent copyState = iota
	frozen
	running
	// lost is a source's copy that went with its node's power.
	lost
)

type world struct {
	source, sourceOnDisk SourceState
	target, targetOnDisk TargetState
	sourceToDo           pending
	targetToDo           pending

	sourceCopy, targetCopy copyState
	// A message that was sent can arrive at any later time, any number of times.
	goSent, abortSent, restoredSent, resumedSent, abortedSent bool
	// restoring is a restore under way; the shim finishes it whatever happens.
	restoring, restoreAsked bool
}

// protocol is the pair of machines under test.
type protocol struct {
	source func(SourceState, SourceEvent) (SourceState, []Action)
	target func(TargetState, TargetEvent) (TargetState, []Action)
}

var correct = protocol{SourceState.Step, TargetState.Step}

type move struct {
	name string
	to   world
}

func (p protocol) moves(w world) []move {
	var moves []move
	add := func(name string, possible bool, change func(*world)) {
		if next := w; possible {
			change(&next)
			moves = append(moves, move{name, next})
		}
	}
	// The agents may fail to write any state but the two that let the target run, and an abort that follows a written hold.
	source := func(name string, possible bool, event SourceEvent) {
		restart := event == SourceRestarted || event == CopyLost
		for _, written := range []bool{true, false} {
			add(name, possible && (w.sourceToDo == "" || restart), func(w *world) {
				if restart {
					w.source = w.sourceOnDisk
				}
				next, actions := p.source(w.source, event)
				if w.source, w.sourceToDo = next, pendingOf(actions); written || next == SourceGo {
					w.sourceOnDisk = next
				}
			})
		}
	}
	target := func(name string, possible bool, event TargetEvent) {
		for _, written := range []bool{true, false} {
			add(name, possible && (w.targetToDo == "" || event == TargetRestarted), func(w *world) {
				if event == TargetRestarted {
					w.target = w.targetOnDisk
				}
				next, actions := p.target(w.target, event)
				if w.target, w.targetToDo = next, pendingOf(actions); written && next != TargetRestoring || next == TargetResumed || w.targetOnDisk == TargetHeld {
					w.targetOnDisk = next
				}
			})
		}
	}

	add("the source freezes", w.source == SourceCopying && !w.restoreAsked, func(w *world) { w.sourceCopy, w.restoreAsked = frozen, true })
	target("the state arrives", w.restoreAsked && w.target == TargetWaiting, Arrived)
	add("the restore begins", w.target == TargetRestoring && !w.restoring, func(w *world) { w.targetCopy, w.restoring = frozen, true })
	target("the restore ends", w.restoring, Restored)
	add("the target says restored", w.target == TargetHeld, func(w *world) { w.restoredSent = true })
	add("the target answers", w.target.Final() && w.targetToDo == "", func(w *world) {
		w.resumedSent, w.abortedSent = w.resumedSent || w.target == TargetResumed, w.abortedSent || w.target == TargetAborted
	})
	source("the source hears restored", w.restoredSent, BothHeld)
	source("the source hears resumed", w.resumedSent, HeardResumed)
	source("the source hears aborted", w.abortedSent, HeardAborted)
	source("the source hears nothing", true, NoAnswer)
	source("the source gives up", true, SourceGivesUp)
	// Only a pod that was never thawed still has its fence.
	add("the source's node fails", w.sourceCopy == frozen && w.source == SourceCopying, func(w *world) { w.sourceCopy = lost })
	source("the source boots", w.sourceCopy == lost && w.sourceOnDisk == SourceCopying && w.source == SourceCopying, CopyLost)
	source("the source restarts", true, SourceRestarted)
	target("the attempt is called off", true, CalledOff)
	target("the target hears go", w.goSent, HeardGo)
	target("the target hears abort", w.abortSent, TargetGivesUp)
	target("the target gives up", true, TargetGivesUp)
	target("the target restarts", true, TargetRestarted)
	add("the source acts", w.sourceToDo != "", func(w *world) { w.perform(&w.sourceToDo) })
	add("the target acts", w.targetToDo != "", func(w *world) { w.perform(&w.targetToDo) })
	return moves
}

func (w *world) perform(toDo *pending) {
	switch Action((*toDo)[0]) {
	case SendGo:
		w.goSent = true
	case SendAbort:
		w.abortSent = true
	case Thaw:
		if w.sourceCopy != lost {
			w.sourceCopy = running
		}
	case Resume:
		if w.targetCopy == frozen {
			w.targetCopy = running
		}
	case Discard:
		w.targetCopy = absent
	}
	*toDo = (*toDo)[1:]
}

func (w world) settled() bool {
	return w.source == SourceMoved && w.targetCopy == running || w.source == SourceUndone && w.sourceCopy != frozen && w.targetCopy == absent
}

// check returns the shortest scenario that breaks a guarantee, and how many worlds it saw.
func (p protocol) check() (scenario string, worlds int) {
	start := world{source: SourceCopying, sourceOnDisk: SourceCopying, target: TargetWaiting, targetOnDisk: TargetWaiting, sourceCopy: running}
	stories, predecessors := map[world][]string{start: nil}, map[world][]world{}
	tell := func(w world, broken string) (string, int) {
		return fmt.Sprintf("%s: %s", broken, strings.Join(stories[w], ", ")), len(stories)
	}
	order := []world{start}
	for i := 0; i < len(order); i++ {
		w := order[i]
		if w.sourceCopy == running && w.targetCopy == running {
			return tell(w, "two copies run")
		}
		if w.source == SourceMoved && w.targetCopy != running {
			return tell(w, "the only copy is given up")
		}
		for _, m := range p.moves(w) {
			predecessors[m.to] = append(predecessors[m.to], w)
			if _, seen := stories[m.to]; !seen {
				stories[m.to] = append(slices.Clone(stories[w]), m.name)
				order = append(order, m.to)
			}
		}
	}

	canSettle := map[world]bool{}
	for queue := slices.DeleteFunc(slices.Clone(order), func(w world) bool { return !w.settled() }); len(queue) > 0; queue = queue[1:] {
		if !canSettle[queue[0]] {
			canSettle[queue[0]] = true
			queue = append(queue, predecessors[queue[0]]...)
		}
	}
	for _, w := range order {
		if !canSettle[w] {
			return tell(w, "it can never end")
		}
	}
	return "", len(stories)
}

func TestOneCopyRunsInEveryOrdering(t *testing.T) {
	scenario, worlds := correct.check()
	require.Empty(t, scenario)
	require.Greater(t, worlds, 100)
}

func TestASourceThatGuessesIsCaught(t *testing.T) {
	guessing := correct
	guessing.source = func(s SourceState, event SourceEvent) (SourceState, []Action) {
		if s == SourceGo && event == NoAnswer {
			return SourceUndone, []Action{Thaw}
		}
		return s.Step(event)
	}
	scenario, _ := guessing.check()
	require.Contains(t, scenario, "two copies run")
}

func TestATargetThatAbortsAfterResumingIsCaught(t *testing.T) {
	fickle := correct
	fickle.target = func(s TargetState, event TargetEvent) (TargetState, []Action) {
		if event == TargetRestarted {
			return TargetAborted, []Action{Discard}
		}
		return s.Step(event)
	}
	scenario, _ := fickle.check()
	require.Contains(t, scenario, "the only copy is given up")
}
