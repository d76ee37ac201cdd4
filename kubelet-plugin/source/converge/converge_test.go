package converge

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const (
	ms  = time.Millisecond
	mib = 1 << 20
)

// model is a pod of 1 GiB behind a link of 100 MiB a second.
type model struct {
	dirtyRate, bulk float64
	search          time.Duration
	maySlow         bool
}

// run returns the last decision, how often the pod was slowed, and how long its pause would really be.
func (m model) run(plan *Plan) (decision Decision, slowed int, pause time.Duration) {
	const size, link = 1024 * mib, 100 * mib
	for now, dirty := time.Unix(1, 0), float64(size); ; {
		took := m.search + seconds(dirty/link)
		decision = plan.After(Round{Began: now, Ended: now.Add(took), Sent: int64(dirty), Bulk: int64(m.bulk)})
		now, dirty = now.Add(took), min(m.dirtyRate*took.Seconds(), size)
		if decision == SlowDown && m.maySlow {
			m.dirtyRate, slowed = m.dirtyRate/2, slowed+1
		} else if decision != Repeat {
			return decision, slowed, plan.Floor + m.search + seconds((dirty+m.bulk)/link)
		}
	}
}

func TestAPodIsFrozenOnlyWithinItsBudget(t *testing.T) {
	for name, c := range map[string]struct {
		model
		budget time.Duration
		want   Decision
		slowed bool
	}{
		"quiet":                        {model{dirtyRate: mib}, 300 * ms, Pause, false},
		"half as fast as the link":     {model{dirtyRate: 50 * mib}, 300 * ms, Pause, false},
		"too fast, with no budget":     {model{dirtyRate: 400 * mib}, 0, Pause, false},
		"too fast":                     {model{dirtyRate: 400 * mib}, 300 * ms, SlowDown, false},
		"too fast, until it is slowed": {model{dirtyRate: 400 * mib, maySlow: true}, 300 * ms, Pause, true},
		"a budget below the floor":     {model{maySlow: true}, 100 * ms, GiveUp, false},
		"shared memory":                {model{bulk: 100 * mib, maySlow: true}, 300 * ms, GiveUp, false},
		"slow to hash":                 {model{search: time.Second, maySlow: true}, 300 * ms, GiveUp, false},
	} {
		plan := &Plan{Budget: c.budget, Floor: 200 * ms}
		decision, slowed, pause := c.run(plan)
		assert.Equal(t, c.want, decision, name)
		assert.Equal(t, c.slowed, slowed > 0, name)
		if decision == Pause {
			assert.InEpsilon(t, pause, plan.Predicted(), 0.1, name)
			assert.True(t, c.budget == 0 || pause <= c.budget, name)
		}
	}
}

func TestARoundThatComparesASpareSaysNothingOfTheLink(t *testing.T) {
	plan, began := &Plan{Budget: 300 * ms, Floor: 200 * ms}, time.Unix(1, 0)
	compared := began.Add(2 * time.Second)

	assert.Equal(t, Repeat, plan.After(Round{Began: began, Ended: compared, Sent: 2 * mib, Bulk: mib, Compared: true}))
	assert.Equal(t, Repeat, plan.After(Round{Began: compared, Ended: compared.Add(60 * ms), Sent: 3 * mib, Bulk: 8 * mib}))
	assert.Equal(t, Pause, plan.After(Round{Began: compared.Add(60 * ms), Ended: compared.Add(100 * ms), Sent: mib / 4, Bulk: 8 * mib}))
	assert.Zero(t, plan.LinkRate())
}
