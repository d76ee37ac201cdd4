package harness

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// Fault is a row of the fault matrix.
type Fault struct {
	// Points are those at which it can strike. Without any, it strikes at all.
	Points []Point
	// prepare, if set, runs before the migrations begin.
	Prepare func(*testing.T)
	// Outage lasts until lift is called. A fault has either that or blow.
	Outage func(*testing.T) (lift func())
	Blow   func(*Cell)
	// WithoutAPI means that the outage takes the API server away.
	WithoutAPI bool
	// OfDrover means that the outage is of Drover alone, which other pods must not notice.
	OfDrover bool
	// KillsPaused means that it has the kubelet kill a pod that the Kubelet engine has paused, and start that afresh.
	KillsPaused bool
	// Usually lists the true ends of a migration, and except those at certain points.
	Usually Ends
	Except  map[Point]Ends
}

// Ends are the reasons with which a migration may end.
type Ends = []v1alpha1.Reason

// Success is the outcome of a migration that has no reason to give.
const Success v1alpha1.Reason = ""

func AgentDies(nodes ...*cluster.Machine) Fault {
	return Fault{Usually: Ends{Success}, OfDrover: true, Outage: CrashOn(cluster.Agent, nodes...)}
}

// CrashOn returns an outage in which a service is killed and stays down.
func CrashOn(service string, nodes ...*cluster.Machine) func(*testing.T) func() {
	return func(t *testing.T) func() {
		var starts []func()
		for _, node := range nodes {
			require.NoError(t, node.Services.Kill(service))
			starts = append(starts, Stop(t, node, service))
		}
		return func() {
			for _, start := range starts {
				start()
			}
		}
	}
}

// Strike lets the fault strike a migration at each point, all at once. stock is the engine for the points of the stock runtime.
func (f Fault) Strike(t *testing.T, points []Point, stock v1alpha1.Engine) {
	if f.Prepare != nil {
		f.Prepare(t)
	}
	cells := reachPoints(t, points, stock)
	if f.Outage == nil {
		for _, c := range slices.Backward(cells) {
			f.Blow(c)
			c.Release()
		}
	} else {
		f.sitOut(t, cells)
	}
	for _, c := range cells {
		c.HoldIn(c.M, "")
	}
	for _, c := range cells {
		t.Run(string(c.Way+c.At), func(t *testing.T) {
			c.T, c.oldMayRestart = t, f.KillsPaused && c.Way == Stock && stock == v1alpha1.EngineKubelet && c.Copies()
			f.judge(c)
		})
	}
	CheckOutOfTheWay(t, Node1, Node2)
	// A node that was called unready during a long outage stays so for up to a minute after it.
	require.NoError(t, Lab.Kubectl(t.Context(), "wait", "--for=condition=Ready", "node", "--all", "--timeout="+Patience.String()).Run())
}

// sitOut lets the migrations run into the outage, and requires that no program has
// to wait for its end, but for one whose pod may have been deleted.
func (f Fault) sitOut(t *testing.T, cells []*Cell) {
	lift := f.Outage(t)
	for _, c := range cells {
		c.Release()
		if !f.WithoutAPI {
			c.HoldIn(c.M, "")
		}
	}
	for _, c := range cells {
		if c.Way == "" {
			c.AwaitBeat()
		}
	}
	if f.OfDrover {
		CheckOutOfTheWay(t, Node1, Node2)
	}
	lift()
}

func (f Fault) judge(c *Cell) {
	m := c.CheckOwnGuarantees(c.M)
	c.Logf("%s in attempt %d: %s", m.Status.Phase, m.Status.Attempt, m.Status.Message)
	allowed, exceptional := f.Except[c.Way+c.At]
	if !exceptional {
		allowed = f.Usually
	}
	require.Contains(c, allowed, m.Status.Reason)
	require.Equal(c, m.Status.Reason == Success, m.Status.Phase == v1alpha1.PhaseSucceeded)

	undone := m.Status.Phase == v1alpha1.PhaseFailed && !admitsLoss(m)
	carried := MovedLive(m) && m.Status.Connections != nil && m.Status.Connections.Kept > 0
	if c.ended == 0 && (undone || carried) {
		assert.Equal(c, c.Instance, c.AskOver(c.Conn), "the client's connection")
	}
}
