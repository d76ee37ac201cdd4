package test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
)

const residentImage = "lab.local/resident:1"

var loadResident = sync.OnceValue(func() error { return loadProgram(context.Background(), residentImage, "./resident") })

// residentPod has a container of ./resident for each list of arguments, and the emptyDir /shared.
func (s *space) residentPod(name string, containers ...string) *corev1.Pod {
	require.NoError(s, loadResident())
	pod := subjectPod(name)
	pod.Spec.Containers = nil
	for i, args := range containers {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: []string{"main", "second", "third"}[i], Image: residentImage,
			Args: append([]string{fmt.Sprint("--listen=:", subjectPort+i)}, strings.Fields(args)...),
		})
	}
	mount(pod, "shared", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	return pod
}

// residents waits until each container has its fixtures, and returns their instances.
func (s *space) residents(pod *corev1.Pod) (instances []string) {
	s.Helper()
	for i := range pod.Spec.Containers {
		instances = append(instances, s.get(addressOf(pod, subjectPort+i), "/instance"))
	}
	return instances
}

func (s *space) checkResidents(pod *corev1.Pod, instances []string) {
	s.Helper()
	require.Equal(s, instances, s.residents(pod), "a program was restarted")
	for i, c := range pod.Spec.Containers {
		failures, err := request(s.Context(), http.MethodGet, addressOf(pod, subjectPort+i), "/check")
		require.NoError(s, err)
		require.Empty(s, failures, "container %s on %s", c.Name, pod.Spec.NodeName)
	}
}

// moveResidentsTwice checks the fixtures, and calls visit, on each of the three nodes.
func (s *space) moveResidentsTwice(pod *corev1.Pod, visit func(*corev1.Pod)) *corev1.Pod {
	s.Helper()
	pod = s.start(pod)
	instances := s.residents(pod)
	for _, node := range lab.Nodes {
		if node.Name != pod.Spec.NodeName {
			var m *migration
			m, pod = s.succeeded(s.begin(live(pod, node.Name)), v1alpha1.StrategyLive)
			assert.EqualValues(s, 1, m.Status.Attempt-min(m.Status.Ledger.Sequence.Tries, 1), s.events(m))
			s.Logf("%s engine: frozen for %d ms, %d KiB sent", m.Status.Engine, m.Status.FrozenMilliseconds, m.Status.Source.SentBytes>>10)
		}
		s.checkResidents(pod, instances)
		visit(pod)
	}
	return pod
}

func limitMemory(c *corev1.Container, limit string) {
	c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse(limit)}
}

func TestProcessesArriveExactly(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("exact", "children pipes timers polls locks signals clock", "logs lazy-fork")
	limitMemory(&pod.Spec.Containers[0], "100Mi")
	var logs []func() string

	s.moveResidentsTwice(pod, func(pod *corev1.Pod) {
		logs = append(logs, s.keepLog(pod, "second"))
		assert.Equal(t, fmt.Sprint(100<<20), s.shell(pod, "main", "cat /sys/fs/cgroup/memory/memory.limit_in_bytes /sys/fs/cgroup/memory.max 2>/dev/null || :"))
		assert.Equal(t, "same", s.shell(pod, "main", `for kind in time cgroup ipc; do [ $(readlink /proc/1/ns/$kind) = $(readlink /proc/self/ns/$kind) ]; done; echo same`),
			"an exec joins the program's namespaces")
		if len(logs) > 1 {
			t.Logf("%s pages were still missing at the fork", s.shell(pod, "main", "cat /shared/missing-at-fork"))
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
func (s *space) keepLog(pod *corev1.Pod, container string) (read func() string) {
	for _, node := range lab.Nodes {
		if node.Name == pod.Spec.NodeName {
			kept := "/var/log/kept-" + string(pod.UID)
			on(s.T, node, `ln /var/log/pods/*_"$1/$2"/0.log "$3"`, string(pod.UID), container, kept)
			s.Cleanup(func() { on(s.T, node, `rm "$1"`, kept) })
			read = func() string { return on(s.T, node, `cat "$1"`, kept) }
		}
	}
	return read
}

func TestContainersKeepWhatTheyShare(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		fixtures := "sysv-% fifos-% mapping-% memfd-%"
		if engine == v1alpha1.EngineCRIU {
			fixtures += " unix-% busy-%"
		}
		pod := onRuntime(s.residentPod("sharing", strings.ReplaceAll(fixtures, "%", "owner"), strings.ReplaceAll(fixtures, "%", "guest"), ""))
		s.moveResidentsTwice(pod, func(*corev1.Pod) {})
	})
}

func TestSharedMemoryDoesNotGrow(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("forks", "forks")
	// With a copy for each process it would need over 250 MiB.
	limitMemory(&pod.Spec.Containers[0], "160Mi")
	var before int
	s.moveResidentsTwice(pod, func(pod *corev1.Pod) {
		used, err := strconv.Atoi(s.shell(pod, "main", `cat $(for pid in $(pidof resident); do echo /proc/$pid/smaps_rollup; done) |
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
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("segment", "segment")
	// A second copy of its 256 MiB would not fit.
	limitMemory(&pod.Spec.Containers[0], "400Mi")
	pod = s.start(pod)
	instances := s.residents(pod)

	for _, node := range []string{node2.Name, node3.Name} {
		var m *migration
		m, pod = s.succeeded(s.begin(live(pod, node)), v1alpha1.StrategyLive)
		s.checkResidents(pod, instances)
		t.Logf("frozen for %d ms, in which %d KiB were sent: %v", m.Status.FrozenMilliseconds, m.Status.Source.FrozenSentBytes>>10, m.Status.Source.Pause.Steps)
		assert.EqualValues(t, 1, m.Status.Attempt, s.events(m))
		assert.Less(t, m.Status.Source.FrozenSentBytes, int64(16<<20))
	}
}
