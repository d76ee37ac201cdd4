package faults

import (
	"flag"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

var soakMoves = flag.Int("moves", 200, "how many times TestManyMovesInARow moves its pod")

func TestManyMovesInARow(t *testing.T) {
	// Agents make some things on first use, and keep them.
	t.Run("warm-up", func(t *testing.T) { moveUnderLoad(t, len(Lab.Nodes)) })
	before := map[string]inventory{}
	for _, node := range Lab.Nodes {
		before[node.Name] = takeInventory(t, node)
	}

	t.Run("moves", func(t *testing.T) { moveUnderLoad(t, *soakMoves) })

	for _, node := range Lab.Nodes {
		var after inventory
		Eventually(t, func() error {
			after = takeInventory(t, node)
			return after.exceeds(before[node.Name])
		})
		t.Logf("%s: %s, then %s", node.Name, before[node.Name].figures(), after.figures())
	}
}

// moveUnderLoad moves a pod round the nodes, while one client keeps a connection
// and another opens one after the other. It leaves no pod.
func moveUnderLoad(t *testing.T, moves int) {
	s := NewSpace(t)
	pod := SubjectPod("restless")
	Mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	w := s.Witness(pod)
	pod = s.Start(pod)
	first := s.State(pod)
	service, conn := s.Expose("restless"), s.DialSubject(pod)
	s.Shell(pod, "main", "echo kept >/data/file; echo kept >/file")
	stop := s.KeepAsking(http.MethodGet, service, "/hit/load")

	var m *Migration
	var pauses []int64
	for move := range moves {
		m = s.AwaitPhase(s.Begin(Live(pod, Lab.Nodes[(move+1)%len(Lab.Nodes)].Name)), v1alpha1.PhaseSucceeded)
		require.EqualValues(t, 1, m.Status.Attempt, "move %d", move)
		w.CheckOwnGuarantees(m)
		require.Equal(t, first.Instance, s.AskOver(conn), "move %d", move)
		require.False(t, t.Failed(), "move %d", move)
		pod, pauses = s.Pod(m.Status.TargetPod), append(pauses, m.Status.FrozenMilliseconds)
		require.NoError(t, API.Delete(t.Context(), m))
	}

	answers, errs := stop()
	assert.Empty(t, errs)
	hits := s.RequireSame(service, first).Hits
	assert.Equal(t, len(answers), hits["load"], "each request counts once")
	assert.Equal(t, "kept\nkept", s.Shell(pod, "main", "cat /data/file /file"))
	slices.Sort(pauses)
	t.Logf("%d moves, %d requests; frozen for %d ms in the median, %d ms at most", moves, len(answers), pauses[moves/2], pauses[moves-1])

	CheckOutOfTheWay(t, Lab.Nodes...)
	require.NoError(t, conn.Close())
	s.DeletePod(pod.Name)
	s.AwaitPods(0)
}

// inventory is what a node has that a migration could leave.
type inventory struct {
	agentPID                         int
	things                           []string
	descriptors, goroutines, heapMiB int
}

// listThings prints a line for each rule, route, mount, file, cgroup and process that could be a move's.
const listThings = `
	nft list tables | grep drover | while read -r _ family name; do nft list table "$family" "$name"; done
	ip rule; ip route | grep -v '^default'
	cut -d' ' -f5 /proc/self/mountinfo
	find /var/lib/drover /run/drover /var/lib/kubelet/checkpoints -mindepth 1 2>/dev/null
	stat -c '%n %s' /var/lib/drover/journal.db
	find /sys/fs/cgroup -type d -path '*kubepods*' -name 'pod*'
	cat /proc/[0-9]*/comm 2>/dev/null | grep -E 'criu|runc|shim|exe'`

func takeInventory(t *testing.T, node *cluster.Machine) inventory {
	agent, err := node.Services.Status(cluster.Agent)
	require.NoError(t, err)
	metrics := agentMetrics(t, node)
	return inventory{
		agentPID: agent.PID, things: slices.Sorted(strings.Lines(On(t, node, listThings+" || :") + "\n")),
		descriptors: metrics["process_open_fds"], goroutines: metrics["go_goroutines"], heapMiB: metrics["go_memstats_heap_inuse_bytes"] >> 20,
	}
}

func agentMetrics(t *testing.T, node *cluster.Machine) map[string]int {
	client := &http.Client{Transport: &http.Transport{DialContext: node.DialContext, DisableKeepAlives: true}}
	text, err := RequestWith(t.Context(), client, http.MethodGet, "127.0.0.1:9477", "/metrics")
	require.NoError(t, err)
	metrics := map[string]int{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if number, err := strconv.ParseFloat(value, 64); err == nil {
			metrics[name] = int(number)
		}
	}
	require.Positive(t, metrics["go_goroutines"])
	return metrics
}

// exceeds allows for what an idle agent has open at one moment and not at another.
func (i inventory) exceeds(earlier inventory) error {
	const slack = 8
	things := slices.Clone(i.things)
	for _, old := range earlier.things {
		if at := slices.Index(things, old); at >= 0 {
			things = slices.Delete(things, at, at+1)
		}
	}
	return Expect(i.agentPID == earlier.agentPID && len(things) == 0 && i.descriptors <= earlier.descriptors+slack && i.goroutines <= earlier.goroutines+slack,
		"the node had %s, and has %s and %q", earlier.figures(), i.figures(), things)
}

func (i inventory) figures() string {
	return fmt.Sprintf("agent %d with %d descriptors, %d goroutines and %d MiB of heap", i.agentPID, i.descriptors, i.goroutines, i.heapMiB)
}
