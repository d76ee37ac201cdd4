package harness

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// Point is where in a migration a fault strikes: a phase, or a step of Copying.
type Point string

const (
	AtPending    Point = "Pending"
	atPreflight  Point = "Preflight"
	atQueued     Point = "Queued"
	atScheduling Point = "Scheduling"
	AtParking    Point = "Parking"
	// atPrecopy has a stream of memory under way.
	atPrecopy Point = "Precopy"
	// AtDump has the pod frozen and locked, and CRIU about to seize it.
	AtDump Point = "Dump"
	// AtRestore has the processes rebuilt on the target, and CRIU still holding them.
	AtRestore Point = "Restore"
	// AtBothHeld has both copies whole and frozen, and nothing recorded.
	AtBothHeld Point = "BothHeld"
	// AtCommitted has "go" recorded, and the target unaware of it.
	AtCommitted  Point = "Committed"
	AtFinishing  Point = "Finishing"
	AtUndoing    Point = "Undoing"
	AtHandingOff Point = "HandingOff"

	// AtStored has a sequential move's checkpoint on both nodes, and the old pod still there.
	AtStored Point = "Stored"
	// AtReplacing has the old pod deleted, and no replacement yet.
	AtReplacing Point = "Replacing"
	// AtDeleted has a pod on the stock runtime deleted for the commit, and "go" yet to arrive.
	AtDeleted Point = "Deleted"
)

// A point with one of these before it is in such a move.
const (
	Sequential Point = "Sequential-"
	Stock      Point = "Stock-"
)

var (
	// The last ones have deadlines of their own, so they are reached last.
	AllPoints = []Point{AtPending, atPreflight, atQueued, atScheduling, AtParking, AtUndoing, AtHandingOff, AtFinishing,
		atPrecopy, AtDump, AtRestore, AtBothHeld, AtCommitted}
	PointsWithReplacement = AllPoints[3:]
	// OtherPoints are reached apart from those, since two holds would take the same link.
	OtherPoints = []Point{Stock + AtParking, Sequential + AtReplacing, Sequential + AtRestore, Sequential + AtDump,
		Stock + AtRestore, Stock + AtBothHeld, Stock + AtDeleted, Sequential + AtStored}
)

// Cell is one migration of the fault matrix. It goes to node2.
type Cell struct {
	*Witness
	// Way is Sequential, Stock or empty.
	Way, At Point
	Source  *cluster.Machine
	Pod     *corev1.Pod
	M       *Migration
	// Conn is a client's connection from before the migration, to this instance of the program.
	Conn     net.Conn
	Instance string
	// CRIU is set where a CRIU is being held.
	CRIU *criuHold
	// Release ends the holds on the nodes.
	Release func()
}

// ReachPoints returns a migration at each point.
func ReachPoints(t *testing.T, points []Point) []*Cell {
	t.Helper()
	return reachPoints(t, points, v1alpha1.EngineRunc)
}

// reachPoints takes the engine for the points of the stock runtime.
func reachPoints(t *testing.T, points []Point, stock v1alpha1.Engine) (cells []*Cell) {
	t.Helper()
	for _, at := range points {
		cells = append(cells, newCell(t, at, stock))
	}
	// Each step is begun for all before it is awaited for any.
	for _, step := range []func(*Cell){(*Cell).begin, (*Cell).awaitHold, (*Cell).enterCopying, (*Cell).awaitPoint} {
		for _, c := range cells {
			step(c)
		}
	}
	return cells
}

func newCell(t *testing.T, at Point, stock v1alpha1.Engine) *Cell {
	c := &Cell{At: at, Source: Node1, Pod: SubjectPod("moving", "--memory=1"), Release: func() {}}
	if way, step, other := strings.Cut(string(at), "-"); other {
		c.Way, c.At = Point(way+"-"), Point(step)
	}
	switch c.Way {
	case Stock:
		ForEngine(stock, c.Pod)
	case Sequential:
		WithoutInterim(c.Pod)
	}
	switch c.At {
	case AtDeleted:
		metav1.SetMetaDataAnnotation(&c.Pod.ObjectMeta, holdAnnotation, c.Pod.Name)
		c.Source = Node3
	case atPrecopy:
		c.Pod = SubjectPod("moving", "--memory=64")
	case AtCommitted, atQueued:
		c.Source = Node3 // Their holds take a link and a limit that the others must not need.
	}
	c.Pod.Spec.NodeName = c.Source.Name
	// A frozen pod that is deleted takes all of its grace period.
	c.Pod.Spec.TerminationGracePeriodSeconds = new(int64(10))
	c.Witness = NewSpace(t).Witness(c.Pod)
	c.Create(c.Pod)
	return c
}

func (c *Cell) Copies() bool {
	return slices.Contains([]Point{atPrecopy, AtDump, AtRestore, AtBothHeld, AtCommitted, AtStored, AtReplacing, AtDeleted}, c.At)
}

func (c *Cell) begin() {
	c.Pod = c.Space.Pod(c.Pod.Name)
	c.Instance = c.State(c.Pod).Instance
	c.Conn = c.DialSubject(c.Pod)
	how, phase := Live(c.Pod, Node2.Name), v1alpha1.Phase(c.At)
	how.KeepName = new(c.Way == Sequential)
	if c.At == AtHandingOff {
		how.Strategy = v1alpha1.StrategyHandoff
	}
	if c.Copies() || c.At == AtUndoing {
		phase = v1alpha1.PhaseParking
	}
	if c.At == atQueued {
		phase = v1alpha1.PhasePending
	}
	c.M = c.BeginHeld(how, phase)
}

func (c *Cell) awaitHold() {
	c.Await("held", IsHeld)
	if c.At == AtUndoing {
		c.DeletePod(c.M.Status.TargetPod)
		c.HoldIn(c.M, v1alpha1.PhaseUndoing)
		c.Await("held in Undoing", IsHeld)
	}
}

func (c *Cell) Await(what string, condition func(*Migration) bool) {
	c.Helper()
	c.M = Await(c.Space, c.M, what, func(m *Migration) bool { return condition(m) || m.Status.Phase.Final() })
	require.False(c, c.M.Status.Phase.Final(), "on the way to %s: %s", c.At, c.M.Status.Message)
}

func (c *Cell) enterCopying() {
	switch c.At {
	case atPrecopy:
		c.Release = FilterOutput(c.T, c.Source, "test-slow", "tcp dport 9478 ct bytes > 24000000 limit rate over 1 mbytes/second drop")
	case atQueued:
		c.queueBehindCommitted()
		return
	case AtDump:
		c.CRIU = new(c.HoldCRIU(c.M, c.Source, "pre-dump"))
	case AtStored:
		c.HoldIn(c.M, v1alpha1.PhaseCopying)
		return
	case AtReplacing:
		c.HoldIn(c.M, v1alpha1.PhaseReplacing)
		return
	case AtBothHeld, AtDeleted:
		c.CRIU = new(c.HoldCRIU(c.M, Node2, "post-resume"))
	case AtRestore, AtCommitted:
		c.CRIU = new(c.HoldCRIU(c.M, Node2, AfterRestore))
	default:
		return
	}
	if c.CRIU != nil {
		c.Release = c.CRIU.Release
	}
	c.HoldIn(c.M, "")
}

// queueBehindCommitted lowers the node's limit for as long as it takes to join the queue.
func (c *Cell) queueBehindCommitted() {
	limit := func(count int) {
		c.Kubectl("patch", "migrationnode", c.Source.Name, "--type=merge", "-p", fmt.Sprintf(`{"status":{"limits":{"outgoing":%d}}}`, count))
	}
	limit(1)
	defer limit(0)
	c.HoldIn(c.M, v1alpha1.PhaseQueued)
	c.Await("queued", func(m *Migration) bool { return m.Status.Phase == v1alpha1.PhaseQueued })
}

func (c *Cell) awaitPoint() {
	if c.CRIU != nil {
		c.CRIU.AwaitPID()
	}
	switch c.At {
	case atPrecopy:
		c.Await("being copied", func(m *Migration) bool { return m.Status.CurrentSource().SentBytes > 16<<20 })
	case AtStored, AtReplacing:
		c.Await("held", IsHeld)
	case AtDeleted:
		c.deleteForCommit()
	case AtCommitted:
		// The answer to the restore still gets out, and "go" does not get in.
		c.Release = FilterOutput(c.T, c.Source, "test-mute", "ip daddr "+Node2.IPs[0].String()+" tcp dport 9478 drop")
		c.CRIU.Release()
		c.CRIU = nil
		c.Await("committed", func(m *Migration) bool { return m.Status.CurrentSource().State == v1alpha1.SourceCommitted })
	}
	c.Await("read", func(*Migration) bool { return true })
	attempt := 1
	if c.Way == Sequential && (c.At == AtReplacing || c.At == AtRestore) {
		attempt = 2
	}
	require.EqualValues(c, attempt, c.M.Status.Attempt, "on the way to %s: %s", c.At, c.M.Status.Message)
}
