package simulation

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

var (
	schedules = flag.Uint64("schedules", 100_000, "how many schedules to run")
	firstSeed = flag.Uint64("from", 0, "the seed of the first schedule")
	oneSeed   = flag.Int64("seed", -1, "run only this schedule, and print its steps")
)

// maxFaults is the most that a schedule has.
const maxFaults = 6

// simulator runs schedules on one goroutine.
type simulator struct {
	variant variant
	pool    pool
	trail   []point
	observe func(fault, *process)
}

func newSimulator(t *testing.T) *simulator {
	s := &simulator{variant: product}
	t.Cleanup(s.pool.close)
	return s
}

func (s *simulator) run(w *world) *world {
	w.variant, w.pool, w.trail = s.variant, &s.pool, s.trail[:0]
	w.run()
	s.trail = w.trail
	return w
}

// explore runs the schedule that a seed stands for.
func (s *simulator) explore(seed uint64) *world {
	random := rand.New(rand.NewPCG(seed, 1))
	chosen := setting{
		strategy:   oneOf(random, v1alpha1.StrategyAuto, v1alpha1.StrategyLive),
		engine:     oneOf(random, v1alpha1.EngineCRIU, v1alpha1.EngineCRIU, v1alpha1.EngineKubelet),
		owner:      oneOf(random, "", "ReplicaSet", "Job"),
		targetNode: oneOf(random, "", "node2"),
		evicted:    oneOf(random, true, true, false),
	}
	if chosen.owner == "Job" && chosen.engine == v1alpha1.EngineKubelet {
		chosen.strategy = v1alpha1.StrategyAuto // Live would only be refused.
	}
	w := &world{schedule: schedule{setting: chosen, order: random.Uint64()}, saboteur: newSaboteur(random)}
	w.saboteur.observe = s.observe
	return s.run(w)
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (w *world) breaks(guarantee string) bool {
	return slices.ContainsFunc(w.violations, func(v violation) bool { return v.guarantee == guarantee })
}

// shrink returns a run that breaks the guarantee too, and from which no one fault can be dropped.
func (s *simulator) shrink(failing schedule, guarantee string) *world {
	best := s.run(&world{schedule: failing})
	try := func(faults []fault) bool {
		// Without a fault the processes interleave otherwise, so other orders get a chance.
		for order := range uint64(40) {
			w := s.run(&world{schedule: schedule{best.setting, cmp.Or(order, best.order), faults}})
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
	fmt.Fprintf(&text, "move a %s pod to %s, strategy %s, engine %s, allowRestart %t\n",
		cmp.Or(w.owner, "bare"), cmp.Or(w.targetNode, "any node"), w.strategy, w.engine, w.evicted)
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
	var (
		mu       sync.Mutex
		workers  sync.WaitGroup
		outcomes = map[string]int{}
		// failures keeps the seed with the fewest faults for each way to fail.
		failures = map[violation]*world{}
		seeds    = map[*world]uint64{}
	)
	stride := uint64(runtime.GOMAXPROCS(0))
	for offset := range stride {
		s := newSimulator(t)
		workers.Go(func() {
			for seed := *firstSeed + offset; seed < *firstSeed+*schedules; seed += stride {
				w := s.explore(seed)
				mu.Lock()
				outcomes[fmt.Sprint(w.status.Phase, " ", w.status.Strategy, " ", w.status.Reason)]++
				if len(w.violations) > 0 {
					if known := failures[w.violations[0]]; known == nil || len(w.faults) < len(known.faults) {
						failures[w.violations[0]], seeds[w] = w, seed
					}
				}
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	for _, outcome := range slices.Sorted(maps.Keys(outcomes)) {
		t.Logf("%6d %s", outcomes[outcome], outcome)
	}
	for broken, w := range failures {
		t.Errorf("%s\nto see every step: go test ./test/simulation -run TestGuarantees -seed %d",
			newSimulator(t).shrink(w.schedule, broken.guarantee).scenario(), seeds[w])
	}
}

func replay(t *testing.T, seed uint64) {
	s := newSimulator(t)
	w := s.explore(seed)
	if len(w.violations) > 0 {
		w = s.shrink(w.schedule, w.violations[0].guarantee)
		t.Fail()
	}
	var steps []string
	w = s.run(&world{schedule: w.schedule, log: func(step string) { steps = append(steps, step) }})
	t.Logf("\n%s\n\n%s", strings.Join(steps, "\n"), w.scenario())
}

func TestScheduleReplaysExactly(t *testing.T) {
	s := newSimulator(t)
	for seed := range uint64(300) {
		explored := s.explore(seed)
		steps := slices.Clone(explored.trail)
		require.True(t, slices.Equal(steps, s.run(&world{schedule: explored.schedule}).trail), "seed %d", seed)
	}
}

func TestWithoutFaultsThePodMovesLive(t *testing.T) {
	s := newSimulator(t)
	for _, engine := range []v1alpha1.Engine{v1alpha1.EngineCRIU, v1alpha1.EngineKubelet} {
		for order := range uint64(100) {
			w := s.run(&world{schedule: schedule{setting: setting{strategy: v1alpha1.StrategyAuto, engine: engine, owner: "ReplicaSet"}, order: order}})
			require.True(t, w.violations == nil && w.committed() && w.status.Attempt == 1 && w.status.Phase == v1alpha1.PhaseSucceeded, w.scenario())
		}
	}
}

func TestAgentsCrashAroundEveryDurableWrite(t *testing.T) {
	crashed := map[string]bool{}
	s := newSimulator(t)
	s.observe = func(f fault, p *process) {
		if strings.HasPrefix(f.kind.text, "the agent on NODE is killed") && p.agent != nil && p.node.name == nodeNames[f.node] {
			crashed[p.actor+" before "+p.action], crashed[p.actor+" after "+p.did] = true, true
		}
	}
	var missing []string
	for actor, states := range map[string][]string{
		"the source": {"Copying", "Go", "Moved", "Undone", "that it has cleaned up"},
		"the target": {"Waiting", "the sandbox", "Held", "Resumed", "Aborted", "that it has cleaned up"},
	} {
		for _, state := range states {
			missing = append(missing, actor+" before record "+state, actor+" after record "+state)
		}
	}
	for seed := uint64(0); len(missing) > 0 && seed < 20_000; seed++ {
		s.explore(seed)
		missing = slices.DeleteFunc(missing, func(crash string) bool { return crashed[crash] })
	}
	require.Empty(t, missing)
}
