package faults

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

const (
	stopped   = v1alpha1.ReasonPodStopped
	lost      = v1alpha1.ReasonTargetLost
	cancelled = v1alpha1.ReasonCancelled
)

var moves = Ends{Success}

func TestTheFaultMatrix(t *testing.T) {
	strike(t, AllPoints, v1alpha1.EngineRunc, map[string]Fault{
		"criu": {
			Points: []Point{AtDump, AtRestore, AtBothHeld}, Blow: killCRIU,
			Usually: moves, Except: map[Point]Ends{AtDump: {Success, stopped}},
		},
		"page-server": {
			Points: slices.DeleteFunc(slices.Clone(PointsWithReplacement), func(at Point) bool { return at == AtUndoing }),
			Blow:   killPageServer, Usually: moves, Except: map[Point]Ends{AtFinishing: {lost}},
		},
		"delete-source": {
			Blow: deleteSource, Usually: Ends{stopped},
			Except: map[Point]Ends{
				AtPending: {v1alpha1.ReasonPodNotRunning, v1alpha1.ReasonPodNotFound}, AtFinishing: moves,
				AtRestore: {stopped, Success}, AtBothHeld: {stopped, Success}, AtCommitted: {stopped, Success},
			},
		},
		"delete-replacement": {
			Points: PointsWithReplacement, Blow: deleteReplacement,
			Usually: moves, Except: map[Point]Ends{AtFinishing: {lost}},
		},
		"delete-migration": {
			Blow: deleteMigration, Usually: Ends{cancelled},
			Except: map[Point]Ends{
				AtRestore: {cancelled, Success}, AtBothHeld: {cancelled, Success},
				AtCommitted: {cancelled, Success}, AtFinishing: moves,
			},
		},
		"program-exits": {
			Blow: endProgram, Usually: Ends{stopped},
			Except: map[Point]Ends{
				// Nothing has been judged yet, or the signal reaches only a copy that is given up.
				AtPending: {Success, stopped, v1alpha1.ReasonPodNotRunning}, AtHandingOff: moves,
				AtRestore: moves, AtBothHeld: moves, AtCommitted: moves,
				// The signal moves with the pod, or the exit is the moved program's.
				AtDump: {lost}, AtFinishing: {lost},
			},
		},
	})
}

func TestTheFaultMatrixOfSequentialMovesAndTheStockRuntime(t *testing.T) {
	strikeOthers(t, OtherPoints, v1alpha1.EngineRunc)
}

func TestTheFaultMatrixOfTheKubeletEngine(t *testing.T) {
	strikeOthers(t, slices.DeleteFunc(slices.Clone(OtherPoints), func(at Point) bool { return !strings.HasPrefix(string(at), string(Stock)) }), v1alpha1.EngineKubelet)
}

func strikeOthers(t *testing.T, points []Point, stock v1alpha1.Engine) {
	withReplacement := slices.DeleteFunc(slices.Clone(OtherPoints), func(at Point) bool { return at == Sequential+AtReplacing })
	// The pod is restored where it was, and the migration says why.
	wentBack := Ends{v1alpha1.ReasonReplacementLost, v1alpha1.ReasonRestoreFailed}
	targetAgent := AgentDies(Node2)
	targetAgent.Except = map[Point]Ends{Stock + AtDeleted: {Success, v1alpha1.ReasonAgentRestarted}}
	strike(t, points, stock, map[string]Fault{
		"target-agent":       targetAgent,
		"criu":               {Points: []Point{Sequential + AtRestore, Stock + AtRestore, Stock + AtBothHeld}, Blow: killCRIU, Usually: moves},
		"page-server":        {Points: withReplacement, Blow: killPageServer, Usually: moves, Except: map[Point]Ends{Stock + AtDeleted: wentBack}},
		"delete-replacement": {Points: withReplacement, Blow: deleteReplacement, Usually: moves, Except: map[Point]Ends{Stock + AtDeleted: wentBack}},
		"delete-source": {
			Points: []Point{Stock + AtParking, Sequential + AtDump, Stock + AtRestore, Stock + AtBothHeld, Sequential + AtStored},
			Blow:   deleteSource, Usually: Ends{stopped, Success}, Except: map[Point]Ends{Stock + AtParking: {stopped}},
		},
		"delete-migration": {
			Blow: deleteMigration, Usually: Ends{cancelled, Success},
			Except: map[Point]Ends{Stock + AtParking: {cancelled}, Sequential + AtReplacing: moves, Sequential + AtRestore: moves},
		},
		"program-exits": {
			Points: []Point{Stock + AtParking, Stock + AtRestore, Stock + AtBothHeld, Sequential + AtStored},
			Blow:   endProgram, Usually: moves, Except: map[Point]Ends{Stock + AtParking: {stopped}},
		},
	})
}

// strike adds the usual outages to those faults, and lets each strike at its own points or else at all.
func strike(t *testing.T, all []Point, stock v1alpha1.Engine, own map[string]Fault) {
	faults := map[string]Fault{
		"source-agent": AgentDies(Node1, Node3),
		"target-agent": AgentDies(Node2),
		"controller":   {Usually: moves, OfDrover: true, Outage: ControllerDies},
		"containerd":   {Usually: moves, KillsPaused: true, Outage: CrashOn(cluster.Containerd, Lab.Nodes...)},
		"kubelet":      {Usually: moves, Outage: CrashOn(cluster.Kubelet, Lab.Nodes...)},
		"api-server":   {Usually: moves, WithoutAPI: true, Outage: apiServerDies},
		"link":         {Usually: moves, Outage: cutLinks},
		"disk":         {Usually: Ends{Success, v1alpha1.ReasonInsufficientSpace}, Prepare: shrinkTargetDisk, Outage: fillTargetDisk},
	}
	maps.Copy(faults, own)
	WithPlacesForAll(t)
	AllowHolds(t)
	for _, name := range slices.Sorted(maps.Keys(faults)) {
		t.Run(name, func(t *testing.T) {
			f, points := faults[name], all
			if f.Points != nil {
				points = slices.DeleteFunc(slices.Clone(f.Points), func(at Point) bool { return !slices.Contains(all, at) })
			}
			f.Strike(t, points, stock)
		})
	}
}

// awaitNotice keeps a dump held until the attempt is being undone. The rest of a pause can outrun the news.
func awaitNotice(c *Cell) {
	if c.At == AtDump {
		c.Await("being undone", func(m *Migration) bool { return m.Status.Phase == v1alpha1.PhaseUndoing })
	}
}

func apiServerDies(t *testing.T) (lift func()) {
	start := CrashOn(cluster.APIServer, Lab.ControlPlane)(t)
	return func() {
		start()
		Eventually(t, func() error { return Lab.Kubectl(t.Context(), "get", "--raw", "/readyz").Run() })
	}
}

// cutLinks parts the target from the other nodes. All still reach the API server.
func cutLinks(t *testing.T) (lift func()) {
	drop := func(to ...*cluster.Machine) string {
		var places []string
		for _, node := range to {
			places = append(places, node.IPs[0].String(), node.PodCIDRs[0].String())
		}
		return "ip daddr { " + strings.Join(places, ", ") + " } drop"
	}
	removals := []func(){
		FilterOutput(t, Node1, "test-cut", drop(Node2)),
		FilterOutput(t, Node3, "test-cut", drop(Node2)),
		FilterOutput(t, Node2, "test-cut", drop(Node1, Node3)),
	}
	return func() {
		for _, remove := range removals {
			remove()
		}
	}
}

// shrinkTargetDisk puts the journal and the staging folder on a file system that can be filled.
func shrinkTargetDisk(t *testing.T) {
	withAgentStopped := func(script string) {
		require.NoError(t, Node2.Services.Stop(cluster.Agent))
		On(t, Node2, script)
		passed := func() string { return On(t, Node2, `grep -c 'self-test passed' /var/log/drover-agent.log`) }
		before := passed()
		require.NoError(t, Node2.Services.Start(cluster.Agent))
		Eventually(t, func() error { return Expect(passed() != before, "the agent has not tested its node") })
	}
	withAgentStopped(`cd /var/lib/drover; mount -t tmpfs -o size=384m,mode=700 small /var/lib/drover; cp -p key.pem /var/lib/drover`)
	t.Cleanup(func() { withAgentStopped(`umount --lazy /var/lib/drover`) })
}

func fillTargetDisk(t *testing.T) (lift func()) {
	On(t, Node2, `! cat /dev/zero >/var/lib/drover/filler`)
	return func() { On(t, Node2, `rm /var/lib/drover/filler`) }
}

// killCRIU waits, in a dump, until CRIU has its own code running inside the program.
func killCRIU(c *Cell) {
	pid := c.CRIU.AwaitPID()
	if c.At != AtDump {
		On(c.T, c.CRIU.Node, `kill -KILL "$1"`, pid)
		return
	}
	c.AllowLoss()
	On(c.T, c.Source, `
		rm "$3"
		until [ -e /var/lib/drover/staging/"$2"-1/main/images/core-1.img ]; do kill -0 "$1"; done
		kill -KILL "$1"`, pid, string(c.M.UID), c.CRIU.File)
}

func killPageServer(c *Cell) {
	// In Scheduling the kubelet may not have made the sandbox yet.
	Eventually(c.T, func() error {
		_, err := Node2.Run(c.Context(), "sh", "-ec", EachTask+"done", "sh", string(c.M.Status.TargetPodUID), "sandbox")
		return err
	})
	KillShim(c.T, Node2, c.M.Status.TargetPodUID)
	if c.At == AtFinishing {
		c.AllowLoss()
		awaitRestart(c, c.M.Status.TargetPod)
	}
}

func deleteSource(c *Cell) {
	if c.At == AtFinishing {
		c.DeletePod(c.Pod.Name)
	} else {
		c.DeleteEarly(c.Pod)
	}
}

func deleteReplacement(c *Cell) {
	if c.At == AtFinishing {
		c.AllowLoss()
	}
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = c.Namespace, c.M.Status.TargetPod
	require.NoError(c, client.IgnoreNotFound(API.Delete(c.Context(), pod)))
}

// endProgram tells the program to exit, wherever it is.
func endProgram(c *Cell) {
	c.AllowEnd()
	if c.At == AtFinishing {
		SignalProgram(c.T, Node2, c.M.Status.TargetPodUID, "TERM")
		awaitRestart(c, c.M.Status.TargetPod)
		return
	}
	SignalProgram(c.T, c.Source, c.Pod.UID, "TERM")
	if c.Way != "" && !c.Copies() {
		Await(c.Space, c.Pod, "restarted", func(pod *corev1.Pod) bool { return Restarts(pod) > 0 })
	} else if !c.Copies() {
		awaitRestart(c, c.Pod.Name)
	}
}

// awaitRestart waits until the kubelet has reported the end of the pod's container.
func awaitRestart(c *Cell, name string) {
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = c.Namespace, name
	Await(c.Space, pod, "restarted", func(pod *corev1.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		return status.State.Terminated != nil || status.LastTerminationState.Terminated != nil
	})
}

func deleteMigration(c *Cell) {
	require.NoError(c, API.Delete(c.Context(), c.M))
	awaitNotice(c)
}
