package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// moveResidentsTwice checks the fixtures, and calls visit, on each of the three nodes.
func moveResidentsTwice(s *Space, pod *corev1.Pod, visit func(*corev1.Pod)) *corev1.Pod {
	s.Helper()
	pod = s.Start(pod)
	instances := s.Residents(pod)
	for _, node := range Lab.Nodes {
		if node.Name != pod.Spec.NodeName {
			var m *Migration
			m, pod = s.Succeeded(s.Begin(Live(pod, node.Name)), v1alpha1.StrategyLive)
			assert.EqualValues(s, 1, m.Status.Attempt-min(m.Status.Ledger.Sequence.Tries, 1), s.Events(m))
			s.Logf("%s engine: frozen for %d ms, %d KiB sent", m.Status.Engine, m.Status.FrozenMilliseconds, m.Status.Source.SentBytes>>10)
		}
		s.CheckResidents(pod, instances)
		visit(pod)
	}
	return pod
}

func TestProcessesArriveExactly(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.ResidentPod("exact", "children pipes timers polls locks signals clock", "logs lazy-fork")
	LimitMemory(&pod.Spec.Containers[0], "100Mi")
	var logs []func() string

	moveResidentsTwice(s, pod, func(pod *corev1.Pod) {
		logs = append(logs, keepLog(s, pod, "second"))
		assert.Equal(t, fmt.Sprint(100<<20), s.Shell(pod, "main", "cat /sys/fs/cgroup/memory/memory.limit_in_bytes /sys/fs/cgroup/memory.max 2>/dev/null || :"))
		assert.Equal(t, "same", s.Shell(pod, "main", `for kind in time cgroup ipc; do [ $(readlink /proc/1/ns/$kind) = $(readlink /proc/self/ns/$kind) ]; done; echo same`),
			"an exec joins the program's namespaces")
		if len(logs) > 1 {
			t.Logf("%s pages were still missing at the fork", s.Shell(pod, "main", "cat /shared/missing-at-fork"))
		}
	})

	streams := map[string]*strings.Builder{"stdout": {}, "stderr": {}}
	for _, read := range logs {
		entries := strings.Split(read(), "\n")
		require.Greater(t, len(entries), 4, "each pod has logged")
		// The newest entry may be half written.
		if !strings.HasSuffix(entries[len(entries)-1], " P line") {
			entries = entries[:len(entries)-1]
		}
		for _, entry := range entries {
			fields := strings.SplitN(entry, " ", 4) // Time, stream, whether the line ends, text.
			streams[fields[1]].WriteString(fields[3] + map[string]string{"F": "\n"}[fields[2]])
		}
	}
	for name, stream := range streams {
		for number, line := range slices.Collect(strings.Lines(stream.String())) {
			require.Equal(t, fmt.Sprintf("line %d\n", number), line, name)
		}
	}
}

// keepLog links a container's log file, so that it outlasts the pod as it does for a
// log collector that has it open.
func keepLog(s *Space, pod *corev1.Pod, container string) (read func() string) {
	for _, node := range Lab.Nodes {
		if node.Name == pod.Spec.NodeName {
			kept := "/var/log/kept-" + string(pod.UID)
			On(s.T, node, `ln /var/log/pods/*_"$1/$2"/0.log "$3"`, string(pod.UID), container, kept)
			s.Cleanup(func() { On(s.T, node, `rm "$1"`, kept) })
			read = func() string { return On(s.T, node, `cat "$1"`, kept) }
		}
	}
	return read
}

func TestContainersKeepWhatTheyShare(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		fixtures := "sysv-% fifos-% mapping-% memfd-%"
		if engine == v1alpha1.EngineCRIU {
			fixtures += " unix-% busy-%"
		}
		pod := onRuntime(s.ResidentPod("sharing", strings.ReplaceAll(fixtures, "%", "owner"), strings.ReplaceAll(fixtures, "%", "guest"), ""))
		moveResidentsTwice(s, pod, func(*corev1.Pod) {})
	})
}

func TestSharedMemoryDoesNotGrow(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.ResidentPod("forks", "forks")
	// With a copy for each process it would need over 250 MiB.
	LimitMemory(&pod.Spec.Containers[0], "160Mi")
	var before int
	moveResidentsTwice(s, pod, func(pod *corev1.Pod) {
		used, err := strconv.Atoi(s.Shell(pod, "main", `cat $(for pid in $(pidof resident); do echo /proc/$pid/smaps_rollup; done) |
			awk '/^Pss_(Anon|Shmem):/ { sum += $2 } END { print sum }'`))
		require.NoError(t, err)
		t.Logf("%d KiB of proportional memory on %s", used, pod.Spec.NodeName)
		if before == 0 {
			before = used
		}
		assert.Greater(t, used, 76<<10)
		assert.Less(t, used, before+4<<10)
	})
}

func TestSharedMemoryIsCopiedBeforeThePause(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.ResidentPod("segment", "segment")
	// A second copy of its 256 MiB would not fit.
	LimitMemory(&pod.Spec.Containers[0], "400Mi")
	pod = s.Start(pod)
	instances := s.Residents(pod)

	for _, node := range []string{Node2.Name, Node3.Name} {
		var m *Migration
		m, pod = s.Succeeded(s.Begin(Live(pod, node)), v1alpha1.StrategyLive)
		s.CheckResidents(pod, instances)
		t.Logf("frozen for %d ms, in which %d KiB were sent: %v", m.Status.FrozenMilliseconds, m.Status.Source.FrozenSentBytes>>10, m.Status.Source.Pause.Steps)
		assert.EqualValues(t, 1, m.Status.Attempt, s.Events(m))
		assert.Less(t, m.Status.Source.FrozenSentBytes, int64(16<<20))
	}
}
