package simulation

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

// strikes returns a fault of the first kind whose text has the words.
func strikes(actor, action, words string, node, seconds int) fault {
	kind := slices.IndexFunc(faultKinds, func(kind *faultKind) bool { return strings.Contains(kind.text, words) })
	return fault{at: point{actor, action}, nth: 1, kind: faultKinds[kind], node: node - 1, lasts: time.Duration(seconds) * time.Second}
}

const sourceAgent, targetAgent = "the agent on node1", "the agent on node2"

// These need so many faults in the right places that seeds seldom find them.
func TestRareScenarios(t *testing.T) {
	for name, faults := range map[string][]fault{
		"a report of progress overtakes the last report": {
			strikes(sourceAgent, "report Copying", "late", 1, 3),
			strikes(sourceAgent, "dump the pod", "it fails", 1, 0),
			strikes(sourceAgent, "report Undone and cleaned up", "the controller is killed", 1, 20),
		},
		"the source reboots after go, with the API server away": {
			strikes(targetAgent, "record Resumed", "API server is down", 1, 20),
			strikes(targetAgent, "unlock the network", "loses power", 1, 3),
			strikes(targetAgent, "resume the pod", "cannot reach other nodes", 1, 45),
		},
		"a lost target's report arrives after the old pod has thawed": {
			strikes(sourceAgent, "send go", "seems to fail", 1, 0),
			strikes(targetAgent, "report Resumed", "late", 2, 20),
			strikes(targetAgent, "read a PodMigration", "lost for good", 2, 3),
			strikes(sourceAgent, "remove its folder", "it stalls", 1, 45),
		},
		"a source refuses, restarts, and finds no such report": {
			strikes(sourceAgent, "read a Pod", "it fails", 1, 0),
			strikes(sourceAgent, "report Refused and cleaned up", "late", 1, 3),
			strikes(sourceAgent, "read a PodMigration", "with its guard", 1, 0),
			strikes(targetAgent, "record Resumed", "it stalls", 2, 4),
		},
		"a report that the target awaits space arrives after it has parked": {
			strikes(targetAgent, "record Waiting", "staging space", 2, 3),
			strikes(targetAgent, "report AwaitingSpace", "late", 2, 20),
			strikes(targetAgent, "report Parked", "the controller is killed", 2, 45),
		},
		"the restored copy is killed as it is about to resume": {
			strikes(targetAgent, "resume the pod", "exits or is killed", 2, 0),
			strikes(targetAgent, "see the memory loaded", "it stalls", 2, 45),
		},
		"the source is cut off, thaws and is lost, and the target still holds its copy": {
			strikes("the shim", "restore the containers", "cannot reach other nodes", 1, 200),
			strikes(sourceAgent, "record Undone", "cannot reach the API server", 1, 200),
			strikes(sourceAgent, "remove its folder", "lost for good", 1, 3),
		},
		"a held copy is aborted, its agent restarts, and go arrives late": {
			strikes(sourceAgent, "send go", "late", 1, 200),
			strikes(sourceAgent, "report Committed", "cannot reach other nodes", 1, 45),
			strikes(targetAgent, "record Aborted", "it fails", 2, 0),
			strikes(targetAgent, "discard the copy", "with its guard", 2, 200),
		},
	} {
		t.Run(name, func(t *testing.T) { playInManyOrders(t, setting{engine: v1alpha1.EngineCRIU}, faults...) })
	}
}

func TestRareScenariosOfTheKubeletEngine(t *testing.T) {
	for name, faults := range map[string][]fault{
		"the old pod's grace ends before anyone hears of its checkpoint": {
			strikes("", "go arrives", "is killed, and is back", 2, 0),
			strikes(sourceAgent, "record Stored", "API server is down", 1, 200),
		},
		"the target aborts, and the source cannot learn whether its deletion worked": {
			strikes(sourceAgent, "delete a Pod", "seems to fail", 1, 0),
			strikes(sourceAgent, "report Committed", "is killed, and is back", 2, 0),
			strikes(targetAgent, "record Aborted", "API server is down", 1, 200),
		},
		"the pod's owner deletes it first": {
			strikes(sourceAgent, "delete a Pod", "is deleted with a grace", 1, 20),
			strikes("", "go arrives", "is killed, and is back", 2, 0),
		},
	} {
		t.Run(name, func(t *testing.T) { playInManyOrders(t, setting{engine: v1alpha1.EngineKubelet}, faults...) })
	}
}

func playInManyOrders(t *testing.T, chosen setting, faults ...fault) {
	chosen.strategy, chosen.containers = v1alpha1.StrategyAuto, 1
	complete := false
	for order := range uint64(20) {
		w := (&world{schedule: schedule{chosen, order, faults}}).run(t)
		require.Empty(t, w.violations, w.scenario())
		complete = complete || w.struck >= min(len(faults), 3)
	}
	require.True(t, complete, "the faults no longer strike")
}

func TestAMigrationOutlastsTheFreezeOfAPodWhoseCheckpointIsTakenBack(t *testing.T) {
	playInManyOrders(t, setting{engine: v1alpha1.EngineCRIU, owner: "StatefulSet"}, strikes(sourceAgent, "report Stored", "cannot reach the API server", 1, 200))
}

// Each step of an agent in a move without faults is tried with each of the worst that can come just before it.
func TestTheWorstFaultsAtEveryStep(t *testing.T) {
	for _, chosen := range []setting{
		{engine: v1alpha1.EngineCRIU}, {engine: v1alpha1.EngineKubelet}, {engine: v1alpha1.EngineCRIU, owner: "StatefulSet"},
	} {
		chosen.strategy, chosen.containers = v1alpha1.StrategyLive, 1
		visits := map[point]int{}
		for _, step := range (&world{schedule: schedule{setting: chosen}}).run(t).trail {
			if visits[step.point]++; step.actor != sourceAgent && step.actor != targetAgent {
				continue
			}
			for _, words := range []string{"is killed, and is back", "with its guard", "loses power"} {
				f := strikes(step.actor, step.action, words, map[string]int{sourceAgent: 1, targetAgent: 2}[step.actor], 20)
				f.nth = visits[step.point]
				w := (&world{schedule: schedule{setting: chosen, faults: []fault{f}}}).run(t)
				require.Equal(t, 1, w.struck, f)
				require.Empty(t, w.violations, w.scenario())
			}
		}
	}
}
