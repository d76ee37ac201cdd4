//go:build faults

package test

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
)

func TestTheFaultMatrix(t *testing.T) {
	const (
		stopped = v1alpha1.ReasonPodStopped
		lost    = v1alpha1.ReasonTargetLost
	)
	moves := ends{success}
	faults := map[string]fault{
		"source-agent": agentDies(node1, node3),
		"target-agent": agentDies(node2),
		"controller":   {usually: moves, ofDrover: true, outage: controllerDies},
		"containerd":   {usually: moves, outage: crashOn(cluster.Containerd, lab.Nodes...)},
		"kubelet":      {usually: moves, outage: crashOn(cluster.Kubelet, lab.Nodes...)},
		"api-server":   {usually: moves, withoutAPI: true, outage: apiServerDies},
		"link":         {usually: moves, outage: cutLinks},
		"disk":         {usually: ends{success, v1alpha1.ReasonInsufficientSpace}, prepare: shrinkTargetDisk, outage: fillTargetDisk},
		"criu": {
			points: []point{atDump, atRestore, atBothHeld}, blow: killCRIU,
			usually: moves, except: map[point]ends{atDump: {success, stopped}},
		},
		"page-server": {
			points: slices.DeleteFunc(slices.Clone(pointsWithReplacement), func(at point) bool { return at == atUndoing }),
			blow:   killPageServer, usually: moves, except: map[point]ends{atFinishing: {lost}},
		},
		"delete-source": {
			blow: deleteSource, usually: ends{stopped},
			except: map[point]ends{
				atPending: {v1alpha1.ReasonPodNotRunning, v1alpha1.ReasonPodNotFound}, atFinishing: moves,
				atRestore: {stopped, success}, atBothHeld: {stopped, success}, atCommitted: {stopped, success},
			},
		},
		"delete-replacement": {
			points: pointsWithReplacement, blow: deleteReplacement,
			usually: moves, except: map[point]ends{atFinishing: {lost}},
		},
		"delete-migration": {
			blow: func(c *cell) { require.NoError(c, api.Delete(c.Context(), c.m)); c.awaitNotice() }, usually: ends{v1alpha1.ReasonCancelled},
			except: map[point]ends{
				atRestore: {v1alpha1.ReasonCancelled, success}, atBothHeld: {v1alpha1.ReasonCancelled, success},
				atCommitted: {v1alpha1.ReasonCancelled, success}, atFinishing: moves,
			},
		},
		"program-exits": {
			blow: endProgram, usually: ends{stopped},
			except: map[point]ends{
				// Nothing has been judged yet, or the signal reaches only a copy that is given up.
				atPending: {success, stopped, v1alpha1.ReasonPodNotRunning}, atHandingOff: moves,
				atRestore: moves, atBothHeld: moves, atCommitted: moves,
				// The signal moves with the pod, or the exit is the moved program's.
				atDump: {lost}, atFinishing: {lost},
			},
		},
	}
	withPlacesForAll(t)
	allowHolds(t)
	for _, name := range slices.Sorted(maps.Keys(faults)) {
		t.Run(name, func(t *testing.T) {
			if f := faults[name]; f.points == nil {
				f.run(t, allPoints)
			} else {
				f.run(t, f.points)
			}
		})
	}
}

// awaitNotice keeps a dump held until the attempt is being undone. The rest of a pause can outrun the news.
func (c *cell) awaitNotice() {
	if c.at == atDump {
		c.await("being undone", func(m *migration) bool { return m.Status.Phase == v1alpha1.PhaseUndoing })
	}
}

func apiServerDies(t *testing.T) (lift func()) {
	start := crashOn(cluster.APIServer, lab.ControlPlane)(t)
	return func() {
		start()
		eventually(t, func() error { return lab.Kubectl(t.Context(), "get", "--raw", "/readyz").Run() })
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
		filterOutput(t, node1, "test-cut", drop(node2)),
		filterOutput(t, node3, "test-cut", drop(node2)),
		filterOutput(t, node2, "test-cut", drop(node1, node3)),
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
		require.NoError(t, node2.Services.Stop(cluster.Agent))
		on(t, node2, script)
		passed := func() string { return on(t, node2, `grep -c 'self-test passed' /var/log/drover-agent.log`) }
		before := passed()
		require.NoError(t, node2.Services.Start(cluster.Agent))
		eventually(t, func() error { return expect(passed() != before, "the agent has not tested its node") })
	}
	withAgentStopped(`cd /var/lib/drover; mount -t tmpfs -o size=384m,mode=700 small /var/lib/drover; cp -p key.pem /var/lib/drover`)
	t.Cleanup(func() { withAgentStopped(`umount --lazy /var/lib/drover`) })
}

func fillTargetDisk(t *testing.T) (lift func()) {
	on(t, node2, `! cat /dev/zero >/var/lib/drover/filler`)
	return func() { on(t, node2, `rm /var/lib/drover/filler`) }
}

// killCRIU waits, in a dump, until CRIU has its own code running inside the program.
func killCRIU(c *cell) {
	pid := c.criu.awaitPID()
	if c.at != atDump {
		on(c.T, c.criu.node, `kill -KILL "$1"`, pid)
		return
	}
	c.allowLoss()
	on(c.T, c.source, `
		log=$(echo /var/lib/drover/staging/"$2"-1/main/dump.log)
		rm "$3"
		until grep -q 'Wait for parasite being daemonized' "$log"; do kill -0 "$1"; done
		kill -KILL "$1"`, pid, string(c.m.UID), c.criu.file)
}

func killPageServer(c *cell) {
	// In Scheduling the kubelet may not have made the sandbox yet.
	eventually(c.T, func() error {
		_, err := node2.Run(c.Context(), "sh", "-ec", eachTask+"done", "sh", string(c.m.Status.TargetPodUID), "sandbox")
		return err
	})
	killShim(c.T, node2, c.m.Status.TargetPodUID)
	if c.at == atFinishing {
		c.allowLoss()
		c.awaitRestart(c.m.Status.TargetPod)
	}
}

func deleteSource(c *cell) {
	if c.at != atFinishing {
		c.allowLoss()
	}
	c.deletePod(c.pod.Name)
}

func deleteReplacement(c *cell) {
	if c.at == atFinishing {
		c.allowLoss()
	}
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = c.namespace, c.m.Status.TargetPod
	require.NoError(c, client.IgnoreNotFound(api.Delete(c.Context(), pod)))
}

// endProgram tells the program to exit, wherever it is.
func endProgram(c *cell) {
	c.allowEnd()
	if c.at == atFinishing {
		signalProgram(c.T, node2, c.m.Status.TargetPodUID, "TERM")
		c.awaitRestart(c.m.Status.TargetPod)
		return
	}
	signalProgram(c.T, c.source, c.pod.UID, "TERM")
	if !c.copies() {
		c.awaitRestart(c.pod.Name)
	}
}

// awaitRestart waits until the kubelet has reported the end of the pod's container.
func (c *cell) awaitRestart(name string) {
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = c.namespace, name
	await(c.space, pod, "restarted", func(pod *corev1.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		return status.State.Terminated != nil || status.LastTerminationState.Terminated != nil
	})
}
