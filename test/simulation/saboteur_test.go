package simulation

import (
	"math/rand/v2"
	"slices"

	"drover.dev/drover/api/v1alpha1"
)

// saboteur chooses the faults of a schedule while it runs, so that they also strike
// on the paths that earlier faults have opened.
type saboteur struct {
	random *rand.Rand
	// left counts the faults to come, and gap the steps until the next.
	left, gap int
	// idleUntil keeps the first gap from counting, to gather faults where the stakes are highest.
	idleUntil func(*world) bool
}

// stepsOfAMove is about how many steps a migration without faults takes.
const stepsOfAMove = 300

func newSaboteur(random *rand.Rand) *saboteur {
	s := &saboteur{random: random, left: 1 + random.IntN(maxFaults), gap: random.IntN(stepsOfAMove)}
	switch random.IntN(5) {
	case 0:
		s.gap, s.idleUntil = random.IntN(100), func(w *world) bool {
			return w.status.Phase == v1alpha1.PhaseCopying || w.status.Attempt > 1 || w.guarded
		}
	case 1, 2:
		s.gap, s.idleUntil = random.IntN(25), func(w *world) bool {
			return w.pods[len(w.pods)-1].first() == restored || w.status.Attempt > 1 || w.status.CurrentTarget().State == v1alpha1.TargetStored ||
				w.store != "" && w.old().first() == frozen || w.guarded
		}
	}
	return s
}

func (s *saboteur) choose(w *world, p *process) (fault, bool) {
	if s.idleUntil != nil && !s.idleUntil(w) {
		return fault{}, false
	}
	s.idleUntil = nil
	if s.gap--; s.left == 0 || s.gap >= 0 {
		return fault{}, false
	}
	// Most holes need several faults close together.
	s.left, s.gap = s.left-1, s.random.IntN([]int{4, 12, 40, stepsOfAMove}[s.random.IntN(4)])

	f := fault{at: p.point, lasts: durations[s.random.IntN(len(durations))], node: []int{0, 0, 0, 0, 1, 1, 1, 1, 2}[s.random.IntN(9)]}
	if p.node != nil && s.random.IntN(2) == 0 {
		f.node = slices.Index(w.nodes, p.node)
	}
	total := 0
	for _, kind := range faultKinds {
		if kind.mishap == 0 || p.risks&kind.mishap != 0 {
			if total += kind.weight; s.random.IntN(total) < kind.weight {
				f.kind = kind
			}
		}
	}
	for _, passed := range w.trail {
		if passed.point == p.point {
			f.nth++
		}
	}
	w.faults = append(w.faults, f)
	return f, true
}
