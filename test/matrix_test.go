package test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// fault is a row of the fault matrix.
type fault struct {
	// points are those at which it can strike. Without any, it strikes at all.
	points []point
	// prepare, if set, runs before the migrations begin.
	prepare func(*testing.T)
	// outage lasts until lift is called. A fault has either that or blow.
	outage func(*testing.T) (lift func())
	blow   func(*cell)
	// withoutAPI means that the outage takes the API server away.
	withoutAPI bool
	// ofDrover means that the outage is of Drover alone, which other pods must not notice.
	ofDrover bool
	// usually lists the true ends of a migration, and except those at certain points.
	usually ends
	except  map[point]ends
}

// ends are the reasons with which a migration may end.
type ends = []v1alpha1.Reason

// success is the outcome of a migration that has no reason to give.
const success v1alpha1.Reason = ""

func agentDies(nodes ...*cluster.Machine) fault {
	return fault{usually: ends{success}, ofDrover: true, outage: crashOn(cluster.Agent, nodes...)}
}

// crashOn returns an outage in which a service is killed and stays down.
func crashOn(service string, nodes ...*cluster.Machine) func(*testing.T) func() {
	return func(t *testing.T) func() {
		var starts []func()
		for _, node := range nodes {
			require.NoError(t, node.Services.Kill(service))
			starts = append(starts, stop(t, node, service))
		}
		return func() {
			for _, start := range starts {
				start()
			}
		}
	}
}

func TestASampleOfTheFaultMatrix(t *testing.T) {
	allowHolds(t)
	agentDies(node1).run(t, []point{atRestore, atBothHeld})
}

// run lets the fault strike a migration at each point, all at once.
func (f fault) run(t *testing.T, points []point) {
	if f.prepare != nil {
		f.prepare(t)
	}
	cells := reachPoints(t, points)
	if f.outage == nil {
		for _, c := range slices.Backward(cells) {
			f.blow(c)
			c.release()
		}
	} else {
		f.sitOut(t, cells)
	}
	for _, c := range cells {
		c.holdIn(c.m, "")
	}
	for _, c := range cells {
		t.Run(string(c.at), func(t *testing.T) {
			c.T = t
			f.judge(c)
		})
	}
	checkOutOfTheWay(t, node1, node2)
	// A node that was called unready during a long outage stays so for up to a minute after it.
	require.NoError(t, lab.Kubectl(t.Context(), "wait", "--for=condition=Ready", "node", "--all", "--timeout="+patience.String()).Run())
}

// sitOut lets the migrations run into the outage, and requires that no program has
// to wait for its end.
func (f fault) sitOut(t *testing.T, cells []*cell) {
	lift := f.outage(t)
	for _, c := range cells {
		c.release()
		if !f.withoutAPI {
			c.holdIn(c.m, "")
		}
	}
	for _, c := range cells {
		c.awaitBeat()
	}
	if f.ofDrover {
		checkOutOfTheWay(t, node1, node2)
	}
	lift()
}

func (f fault) judge(c *cell) {
	m := c.checkOwnGuarantees(c.m)
	c.Logf("%s in attempt %d: %s", m.Status.Phase, m.Status.Attempt, m.Status.Message)
	allowed, exceptional := f.except[c.at]
	if !exceptional {
		allowed = f.usually
	}
	require.Contains(c, allowed, m.Status.Reason)
	require.Equal(c, m.Status.Reason == success, m.Status.Phase == v1alpha1.PhaseSucceeded)

	undone := m.Status.Phase == v1alpha1.PhaseFailed && !admitsLoss(m)
	carried := movedLive(m) && m.Status.Connections != nil && m.Status.Connections.Kept > 0
	if c.ended == 0 && (undone || carried) {
		assert.Equal(c, c.instance, c.askOver(c.conn), "the client's connection")
	}
}
