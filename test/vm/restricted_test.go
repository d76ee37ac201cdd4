package vm

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/report"
	. "drover.dev/drover/test/harness"
)

const (
	restrictedLimit = 128 << 20
	// uptimeGap is far more than any pause, so a clock that followed the node's could not pass for smooth.
	uptimeGap = time.Minute
)

// Moves are dear on emulated machines, so one pod has all that must survive them: it is not root, is confined as the
// restricted profile demands, is at 90% of its memory limit, and watches its clocks. It moves to a node with less
// uptime and back to one with more, each time with a node of an older CPU on offer.
func TestVMRestrictedPodNearItsMemoryLimit(t *testing.T) {
	requireVMs(t)
	if uptime(t, Node1)-uptime(t, Node2) < uptimeGap {
		Eventually(t, func() error { return Expect(uptime(t, Node1) > uptimeGap, "node1 has only just booted") })
		powerOff(t, Node2)()
	}
	require.Greater(t, uptime(t, Node1)-uptime(t, Node2), uptimeGap)
	t.Parallel()

	s := NewSpace(t)
	s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce=restricted")
	require.ErrorContains(t, API.Create(t.Context(), inNamespace(s, SubjectPod("unconfined"))), "violates PodSecurity")
	pod := restrictedPod()
	w := s.Witness(pod)
	pod = s.Start(pod)
	killed := oomKills(t)
	s.Get(AddressOf(pod, SubjectPort), "/fill")
	state, confined := s.State(pod), ask[report.Confinement](s, pod, "/confinement")
	require.Len(t, confined.Threads, 1)
	for _, line := range []string{"Uid:\t1000\t", "CapBnd:\t0000000000000400", "NoNewPrivs:\t1", "Seccomp:\t2"} {
		require.Contains(t, confined.Threads[0], line)
	}
	require.Equal(t, "operation not permitted", confined.Unshare)
	require.EqualValues(t, restrictedLimit, confined.MemoryLimit)
	require.GreaterOrEqual(t, confined.AnonymousMemory, int64(restrictedLimit*9/10))

	refused := s.FailedWith(s.Begin(Live(pod, Node3.Name)), v1alpha1.ReasonIncompatibleNode)
	assert.Contains(t, refused.Status.Message, "lacks the CPU features aes pclmulqdq")
	assert.Empty(t, refused.Status.TargetPod)

	var m *Migration
	for _, want := range []*cluster.Machine{Node2, Node1} {
		clocks := readClocks(s, pod)
		m, pod = s.Succeeded(s.Begin(Live(pod, "")), v1alpha1.StrategyLive)
		require.Equal(t, want.Name, pod.Spec.NodeName, "the pod prefers node3, whose CPU is older")
		assert.EqualValues(t, 1, m.Status.Attempt, s.Events(m))
		pause := time.Duration(m.Status.FrozenMilliseconds) * time.Millisecond
		t.Logf("to %s, frozen for %v", want.Name, pause)
		clocks.requireSmoothUntil(s, readClocks(s, pod), pause)

		s.RequireSame(AddressOf(pod, SubjectPort), state)
		assert.Empty(t, s.Get(AddressOf(pod, SubjectPort), "/ballast"))
		now := ask[report.Confinement](s, pod, "/confinement")
		assert.InEpsilon(t, confined.AnonymousMemory, now.AnonymousMemory, 0.05, "the new pod's cgroup is charged for the memory")
		now.AnonymousMemory = confined.AnonymousMemory
		assert.Equal(t, confined, now)
		assert.Equal(t, "1000", s.Shell(pod, "main", "id -u"))
		assert.Equal(t, "400000 100000", s.Shell(pod, "main", "cat /sys/fs/cgroup/cpu.max"), "the limit that the pause had lifted")
		assert.Equal(t, killed, oomKills(t))
		w.CheckOwnGuarantees(m)
	}
	CheckOutOfTheWay(t, NodesOf(m)...)
}

func restrictedPod() *corev1.Pod {
	pod := SubjectPod("restricted")
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{
		RunAsNonRoot: new(true), RunAsUser: new(int64(1000)), RunAsGroup: new(int64(2000)), SupplementalGroups: []int64{3000},
		SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
	pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{
		AllowPrivilegeEscalation: new(false),
		ReadOnlyRootFilesystem:   new(true),
		Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}, Add: []corev1.Capability{"NET_BIND_SERVICE"}},
	}
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: *resource.NewQuantity(restrictedLimit, resource.BinarySI), corev1.ResourceCPU: resource.MustParse("4")}
	pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 100, Preference: corev1.NodeSelectorTerm{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{Node3.Name}}},
		}}},
	}}
	return pod
}

func inNamespace(s *Space, pod *corev1.Pod) *corev1.Pod {
	pod.Namespace = s.Namespace
	return pod
}

func ask[T report.Confinement | report.Clocks](s *Space, pod *corev1.Pod, path string) (answer T) {
	s.Helper()
	require.NoError(s, json.Unmarshal([]byte(s.Get(AddressOf(pod, SubjectPort), path)), &answer))
	return answer
}

// oomKills returns the counts of node1 and node2.
func oomKills(t *testing.T) [2]string {
	const count = "grep -w oom_kill /proc/vmstat"
	return [2]string{On(t, Node1, count), On(t, Node2, count)}
}

// clockReading is what a subject's clocks showed at some moment between two of the test's own.
type clockReading struct {
	clocks          report.Clocks
	asked, answered time.Time
}

func readClocks(s *Space, pod *corev1.Pod) clockReading {
	asked := time.Now()
	return clockReading{ask[report.Clocks](s, pod, "/clocks"), asked, time.Now()}
}

// requireSmoothUntil requires each clock to have advanced by the time that passed, less at most the pause.
func (r clockReading) requireSmoothUntil(s *Space, later clockReading, pause time.Duration) {
	s.Helper()
	// Each machine calibrates its own timer.
	const drift = time.Second
	least, most := later.asked.Sub(r.answered)-pause-drift, later.answered.Sub(r.asked)+drift
	require.Less(s, most-least, uptimeGap, "a jump would go unnoticed")
	require.NotEmpty(s, r.clocks)
	for name, before := range r.clocks {
		advance := later.clocks[name] - before
		assert.True(s, least <= advance && advance <= most, "the clock %q advanced by %v, not by %v to %v", name, advance, least, most)
	}
}
