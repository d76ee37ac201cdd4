package simulation

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

var (
	schedules = flag.Uint64("schedules", 2000, "how many schedules to run")
	firstSeed = flag.Uint64("from", 0, "the seed of the first schedule")
	oneSeed   = flag.Int64("seed", -1, "run only this schedule, and print its steps")
	until     = flag.String("until", "", "stop as soon as the guarantee of this name is broken")
)

// maxFaults is the most that a schedule has.
const maxFaults = 6

// suspensionShare is one in how many schedules suspends the pod and resumes it. As many give it a standby.
const suspensionShare = 5

var (
	engines = []v1alpha1.Engine{v1alpha1.EngineCRIU, v1alpha1.EngineKubelet}
	owners  = []string{"", "ReplicaSet", "StatefulSet", "Job"}
)

// explore runs the schedule that a seed stands for.
func explore(t *testing.T, seed uint64) *world {
	random := rand.New(rand.NewPCG(seed, 1))
	chosen := setting{
		strategy:   oneOf(random, v1alpha1.StrategyAuto, v1alpha1.StrategyLive),
		engine:     oneOf(random, v1alpha1.EngineCRIU, v1alpha1.EngineCRIU, v1alpha1.EngineRunc),
		owner:      oneOf(random, owners...),
		targetNode: oneOf(random, "", "node2"),
		containers: oneOf(random, 1, 2),
		evicted:    oneOf(random, true, true, false),
	}
	if chosen.owner == "Job" && chosen.engine.OnStockRuntime() {
		chosen.strategy = v1alpha1.StrategyAuto // Live would only be refused.
	}
	if seed%suspensionShare == suspensionShare-1 {
		chosen.store, chosen.strategy, chosen.targetNode = v1alpha1.StoreSuspend, v1alpha1.StrategyLive, ""
	}
	if seed%suspensionShare == 0 {
		chosen.standby, chosen.engine, chosen.strategy, chosen.targetNode = oneOf(random, v1alpha1.StandbyWarm, period, period, period), v1alpha1.EngineCRIU, "", ""
		chosen.doomed = chosen.standby == period && random.IntN(3) > 0
	}
	w := &world{schedule: schedule{setting: chosen, order: random.Uint64()}, saboteur: newSaboteur(random)}
	return w.run(t)
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (w *world) breaks(guarantee string) bool {
	return slices.ContainsFunc(w.violations, func(v violation) bool { return v.guarantee == guarantee })
}

// shrink returns a run that breaks the guarantee too, and from which no one fault can be dropped.
func shrink(t *testing.T, best *world, guarantee string) *world {
	try := func(faults []fault) bool {
		// Without a fault the processes interleave otherwise, so other orders get a chance.
		for order := range uint64(10) {
			w := (&world{schedule: schedule{best.setting, cmp.Or(order, best.order), faults}}).run(t)
			if w.breaks(guarantee) {
				best = w
				return true
			}
		}
		return false
	}
	for i := 0; i < len(best.faults); i++ {
		dropped, rest := best.faults[i], slices.Delete(slices.Clone(best.faults), i, i+1)
		// A fault counts as a visit to its point.
		renumbered := slices.Clone(rest)
		for j := i; j < len(rest); j++ {
			if rest[j].at == dropped.at {
				renumbered[j].nth--
			}
		}
		if try(rest) || try(renumbered) {
			i = -1
		}
	}
	return best
}

func (w *world) scenario() string {
	var text strings.Builder
	fmt.Fprintf(&text, "move a %s pod of %d containers to %s, strategy %s, engine %s, allowRestart %t, store %q, standby %q, doomed %t\n",
		cmp.Or(w.owner, "bare"), w.containers, cmp.Or(w.targetNode, "any node"), w.strategy, w.engine, w.evicted, w.store, w.standby, w.doomed)
	for _, f := range w.faults {
		fmt.Fprintf(&text, "  %s\n", f)
	}
	for _, v := range w.violations {
		fmt.Fprintf(&text, "%s is broken: %s\n", v.guarantee, v.how)
	}
	fmt.Fprintf(&text, "the status: %s, attempt %d, %s. %s", w.status.Phase, w.status.Attempt, cmp.Or(w.status.Reason, "no reason"), w.status.Message)
	return text.String()
}

func TestGuarantees(t *testing.T) {
	if *oneSeed >= 0 {
		replay(t, uint64(*oneSeed))
		return
	}
	// Nearly all memory is garbage, so the collector would run all the time.
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	outcomes, reported := map[string]int{}, map[violation]bool{}
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		w := explore(t, seed)
		outcomes[fmt.Sprint(w.status.Phase, " ", w.status.Strategy, " ", w.status.Reason)]++
		if *until != "" && w.breaks(*until) {
			t.Fatalf("seed %d: %s", seed, w.scenario())
		}
		if *until == "" && w.violations != nil && !reported[w.violations[0]] {
			reported[w.violations[0]] = true
			t.Errorf("%s\nto see every step: go test ./test/simulation -run TestGuarantees -seed %d", shrink(t, w, w.violations[0].guarantee).scenario(), seed)
		}
	}
	for _, outcome := range slices.Sorted(maps.Keys(outcomes)) {
		t.Logf("%6d %s", outcomes[outcome], outcome)
	}
}

func replay(t *testing.T, seed uint64) {
	w := explore(t, seed)
	if len(w.violations) > 0 {
		w = shrink(t, w, w.violations[0].guarantee)
		t.Fail()
	}
	var story strings.Builder
	for _, step := range w.trail {
		fmt.Fprintln(&story, step)
	}
	t.Logf("\n%s\n%s", &story, w.scenario())
}

func TestScheduleReplaysExactly(t *testing.T) {
	for seed := range uint64(100) {
		explored := explore(t, seed)
		require.True(t, slices.Equal(explored.trail, (&world{schedule: explored.schedule}).run(t).trail), "seed %d", seed)
	}
}

func TestWithoutFaultsThePodMovesLive(t *testing.T) {
	for _, engine := range engines {
		for _, owner := range owners[:3] {
			for order := range uint64(10) {
				w := (&world{schedule: schedule{setting: setting{strategy: v1alpha1.StrategyAuto, engine: engine, owner: owner, containers: 2}, order: order}}).run(t)
				require.True(t, w.violations == nil && w.committed() && w.status.Phase == v1alpha1.PhaseSucceeded && w.status.Reason == "", w.scenario())
				require.Equal(t, owner == "StatefulSet", w.status.Sequential)
			}
		}
	}
}
