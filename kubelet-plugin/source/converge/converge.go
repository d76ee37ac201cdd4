// Package converge decides, without I/O, when pre-copy has done what it can, and predicts the pause.
package converge

import "time"

const (
	// A round helps if it is not small, and a fifth smaller than the last.
	smallRound   = 512 << 10
	minShrinkage = 0.8
	// maxRounds bounds the rounds at one speed of the pod.
	maxRounds = 10
	// patience is how many short rounds in a row must miss the budget, since a busy node can spoil any one.
	patience   = 3
	shortRound = time.Second

	// measurableRound is the size from which a round's time is mostly the link's.
	measurableRound = 2 << 20
	// bulkRate is how many bytes a second CRIU dumps and restores. It stands in for a link that is not measured, too.
	bulkRate = 200 << 20
	// inheritRate is how many bytes a second it restores that a process shares with its parent.
	inheritRate = 600 << 20
)

// Round is a finished pass over the running pod.
type Round struct {
	Began, Ended time.Time
	Sent         int64
	// Bulk is the bytes that no round can take, and that are sent whole in the pause.
	Bulk int64
	// Inherited is the bytes that processes share since a fork. They are sent ahead, but restored in the pause.
	Inherited int64
	// Compared means that its time went into finding what the target has already.
	Compared bool
}

// Decision is what to do after a round.
type Decision int

// The decisions.
const (
	Repeat Decision = iota
	Pause
	// SlowDown asks for the pod to be slowed further, and another round. If it cannot be, GiveUp applies.
	SlowDown
	GiveUp
)

// Plan follows the rounds of one attempt.
type Plan struct {
	// Budget is the longest pause allowed, or 0 for any.
	Budget time.Duration
	// Floor is the pause of a pod that has nothing left to send.
	Floor time.Duration

	last           Round
	rounds, misses int
	// measured adds up the rounds that tell the link's speed.
	measuredBytes int64
	measuredTime  time.Duration
	dirtyRate     float64
	// linkless means that no round can tell it: the pod stays on its node, and little of it is sent.
	linkless bool
}

// After takes a round into account.
func (p *Plan) After(r Round) Decision {
	first := p.last.Began.IsZero()
	shrinks := first || p.last.Compared || float64(r.Sent) <= minShrinkage*float64(p.last.Sent)
	if interval := r.Began.Sub(p.last.Began); !first && interval > 0 {
		p.dirtyRate = float64(r.Sent) / interval.Seconds()
	}
	if p.linkless = p.linkless || r.Compared; r.Sent >= measurableRound && !p.linkless {
		p.measuredBytes, p.measuredTime = p.measuredBytes+r.Sent, p.measuredTime+r.Ended.Sub(r.Began)
	}
	p.last, p.rounds = r, p.rounds+1

	switch {
	case p.Budget > 0 && p.Floor > p.Budget:
		return GiveUp
	case r.Compared, r.Sent >= smallRound && shrinks && p.rounds < maxRounds:
		return Repeat
	case p.Budget == 0 || p.Predicted() <= p.Budget:
		p.misses = 0
		return Pause
	}
	if p.misses++; p.misses < patience && r.Ended.Sub(r.Began) < shortRound {
		return Repeat
	}
	p.rounds, p.misses = 0, 0
	if p.Predicted()-p.forChanges() > p.Budget {
		return GiveUp
	}
	return SlowDown
}

// DirtyRate is the bytes a second that the pod changed before the last round.
func (p *Plan) DirtyRate() float64 { return p.dirtyRate }

// LinkRate is in bytes a second, or 0 if too little was sent to tell.
func (p *Plan) LinkRate() float64 {
	if p.measuredTime <= 0 {
		return 0
	}
	return float64(p.measuredBytes) / p.measuredTime.Seconds()
}

// Predicted is the pause if it began now: the floor, the search for changes, the changes, and the memory that CRIU handles.
func (p *Plan) Predicted() time.Duration {
	search := max(p.last.Ended.Sub(p.last.Began)-p.onLink(float64(p.last.Sent)), 0)
	if p.last.Sent >= measurableRound && !p.linkless {
		search = 0 // The link's rate includes it.
	}
	bulk := float64(p.last.Bulk)
	return p.Floor + search + p.forChanges() + max(p.onLink(bulk), seconds(bulk/bulkRate)) + seconds(float64(p.last.Inherited)/inheritRate)
}

// forChanges is the time to send what has changed since the last round began.
func (p *Plan) forChanges() time.Duration {
	return p.onLink(p.dirtyRate * p.last.Ended.Sub(p.last.Began).Seconds())
}

func (p *Plan) onLink(bytes float64) time.Duration {
	if rate := p.LinkRate(); rate > 0 {
		return seconds(bytes / rate)
	}
	return seconds(bytes / bulkRate)
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
