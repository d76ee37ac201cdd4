package simulation

import (
	"slices"
	"strings"
	"testing"
	"time"

	"drover.dev/drover/api/v1alpha1"
)

// strikes returns a fault of the first kind whose text has the words.
func strikes(actor, action, words string, node, seconds int) fault {
	kind := slices.IndexFunc(faultKinds, func(kind *faultKind) bool { return strings.Contains(kind.text, words) })
	return fault{at: point{actor, action}, nth: 1, kind: faultKinds[kind], node: node - 1, lasts: time.Duration(seconds) * time.Second}
}

func (f fault) time(nth int) fault {
	f.nth = nth
	return f
}

// These need so many faults in the right places that seeds seldom find them.
func TestRareScenarios(t *testing.T) {
	const source, target = "the source", "the target"
	for name, faults := range map[string][]fault{
		"a report of progress overtakes the last report": {
			strikes(source, "report progress", "late", 1, 3),
			strikes(source, "freeze and dump the pod", "it fails", 1, 0),
			strikes(source, "report that it has cleaned up", "the controller is killed", 1, 20),
		},
		"the source reboots after go, with the API server away": {
			strikes(target, "record Resumed", "API server is down", 1, 20),
			strikes(target, "resume the pod", "loses power", 1, 3),
			strikes(target, "notice its verdict", "cannot reach other nodes", 1, 45),
		},
		"a lost target's report arrives after the old pod has thawed": {
			strikes(source, "send go", "seems to fail", 1, 0),
			strikes(target, "report its verdict", "late", 2, 20),
			strikes(target, "confirm that the attempt is over", "lost for good", 2, 3),
			strikes(source, "remove its traces", "it stalls", 1, 45),
		},
		"a source says that it never began, restarts, and finds no such report": {
			strikes(source, "read the old pod", "it fails", 1, 0).time(2),
			strikes(source, "report that it never began", "late", 1, 3),
			strikes(source, "confirm that the attempt is over", "with its guard", 1, 0),
			strikes(target, "record Resumed", "it stalls", 2, 4),
		},
		"a source refuses, restarts, and finds no such report": {
			strikes(source, "inspect the pod", "it fails", 1, 0),
			strikes(source, "report its refusal", "late", 1, 3),
			strikes(source, "confirm that the attempt is over", "with its guard", 1, 0),
			strikes(target, "record Resumed", "it stalls", 2, 4),
		},
		"a report that the target awaits space arrives after it has parked": {
			strikes(target, "record Waiting", "staging space", 2, 3),
			strikes(target, "report that it awaits space", "late", 2, 20),
			strikes(target, "report Parked", "the controller is killed", 2, 45),
		},
		"the restored copy is killed as it is about to resume": {
			strikes(target, "resume the pod", "exits or is killed", 2, 0),
			strikes(target, "notice its verdict", "it stalls", 2, 45),
		},
		"the source is cut off, thaws and is lost, and the target still holds its copy": {
			strikes(target, "hear from the shim", "cannot reach other nodes", 1, 200),
			strikes(source, "record Undone", "cannot reach the API server", 1, 200),
			strikes(source, "remove its traces", "lost for good", 1, 3),
		},
		"a held copy is aborted, its agent restarts, and go arrives late": {
			strikes(source, "send go", "late", 1, 200),
			strikes(source, "report Committed", "cannot reach other nodes", 1, 45),
			strikes(target, "record Aborted", "it fails", 2, 0),
			strikes(target, "discard the copy", "with its guard", 2, 200),
		},
	} {
		t.Run(name, func(t *testing.T) { playInManyOrders(t, v1alpha1.EngineCRIU, faults) })
	}
}

func TestRareScenariosOfTheKubeletEngine(t *testing.T) {
	const source, target = "the source", "the target"
	for name, faults := range map[string][]fault{
		"the old pod's grace ends before anyone hears of its checkpoint": {
			strikes(target, "hear go", "is killed, and is back", 2, 0),
			strikes(source, "record Stored", "API server is down", 1, 200),
		},
		"the target aborts, and the source cannot learn whether its deletion worked": {
			strikes(source, "delete the old pod", "seems to fail", 1, 0),
			strikes(source, "report Committed", "is killed, and is back", 2, 0),
			strikes(source, "read whether the old pod is deleted", "API server is down", 1, 200),
		},
		"the pod's owner deletes it first": {
			strikes(source, "delete the old pod", "is deleted with a grace", 1, 20),
			strikes(target, "hear go", "is killed, and is back", 2, 0),
		},
	} {
		t.Run(name, func(t *testing.T) { playInManyOrders(t, v1alpha1.EngineKubelet, faults) })
	}
}

func playInManyOrders(t *testing.T, engine v1alpha1.Engine, faults []fault) {
	s := newSimulator(t)
	complete := false
	for order := range uint64(200) {
		w := s.run(&world{schedule: schedule{setting{strategy: v1alpha1.StrategyAuto, engine: engine}, order, faults}})
		if w.violations != nil {
			t.Fatal(w.scenario())
		}
		complete = complete || w.struck >= min(len(faults), 3)
	}
	if !complete {
		t.Fatal("the faults no longer strike")
	}
}
