package plan

import (
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/migration/plan/steps"
)

// workflows are the parts of one decision.
type workflows struct {
	steps.Steps
	successor  successor
	opening    opening
	parking    parking
	retirement retirement
	finishing  finishing
	heldCopy   heldCopy
	sequential sequential
	copying    copying
	storing    storing
	resuming   resuming
	handoff    handoff
	undoing    undoing
	standby    standby
	caller     caller
	herald     herald
}

func newWorkflows(world observed.World) (w workflows) {
	w.Steps = steps.New(world)
	w.successor = successor{w.Move, w.Outcome}
	w.caller = caller{w.Move, w.Attempts, w.Turn}
	w.opening = opening{w.Move, w.Attempts, w.Outcome, w.successor, w.Checks, w.Placer, w.Turn, w.Deadline, w.caller}
	w.parking = parking{w.Move, w.Attempts, w.Placer, w.Turn}
	w.retirement = retirement{w.Move, w.Arrival, w.Outcome}
	w.finishing = finishing{w.Move, w.Attempts, w.Arrival, w.Outcome, w.retirement, interim{w.Move, w.Arrival}}
	w.heldCopy, w.herald = heldCopy{w.Move}, herald{w.Move}
	w.resuming = resuming{w.Move, w.Attempts, w.Outcome}
	w.sequential = sequential{w.Move, w.Attempts, w.Placer, w.Outcome, w.finishing, w.resuming}
	w.storing = storing{w.Move, w.Attempts, w.sequential, w.Outcome}
	w.standby = standby{w.Move, w.Attempts, w.Placer, w.parking, w.sequential, w.Deadline}
	w.copying = copying{w.Move, w.finishing, w.heldCopy, w.sequential, w.Attempts, w.Placer, w.standby}
	w.handoff = handoff{w.Move, w.finishing, w.Attempts, w.Placer, w.sequential}
	w.undoing = undoing{w.Move, w.finishing, w.sequential, w.Attempts, w.heldCopy}
	return w
}

func (w workflows) decision() Decision {
	w.Deadline.FollowProgress()
	return Decision{Status: *w.Status, Action: w.Action, Pod: w.Pod}
}
