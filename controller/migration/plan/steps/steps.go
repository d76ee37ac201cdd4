// Package steps has the parts of a decision that several of plan's workflows share.
package steps

import "drover.dev/drover/controller/migration/plan/observed"

// Steps are the steps of one decision.
type Steps struct {
	*Move
	Deadline Deadline
	Outcome  Outcome
	Attempts Attempts
	Checks   Checks
	Quota    Quota
	Placer   Placer
	Turn     Turn
	Arrival  Arrival
}

// New begins a decision.
func New(world observed.World) (s Steps) {
	s.Move = &Move{Facts: observed.NewFacts(world)}
	s.Deadline = Deadline{s.Move}
	s.Outcome = Outcome{s.Move}
	s.Attempts = Attempts{s.Move, s.Deadline, s.Outcome}
	s.Checks = Checks{s.Move, s.Attempts, s.Outcome}
	s.Quota = Quota{s.Move, s.Attempts, s.Deadline}
	s.Placer = Placer{s.Move, s.Attempts, s.Checks, s.Quota}
	s.Turn = Turn{s.Move, s.Attempts, s.Deadline}
	s.Arrival = Arrival{s.Move}
	return s
}
