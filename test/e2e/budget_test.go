package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestThePauseIsTrackedAndBrokenDown(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("tracked", "-memory=32"))
	before := s.State(pod)
	node := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: Node1.Name}}
	node = Await(s, node, "its tracking", func(n *v1alpha1.MigrationNode) bool { return n.Status.Tracking != "" })

	for _, budget := range []string{`"0s"`, `"soon"`} {
		create := Lab.Kubectl(t.Context(), "create", "--dry-run=server", "--filename=-")
		create.Stdin = strings.NewReader(`{"apiVersion":"drover.dev/v1alpha1","kind":"PodMigration","metadata":{"name":"m"},"spec":{"podName":"p","maxPause":` + budget + `}}`)
		_, err := cluster.Output(create)
		assert.ErrorContains(t, err, "spec.maxPause", budget)
	}

	how := Live(pod, Node2.Name)
	how.MaxPause, how.AllowSlowdown = &metav1.Duration{Duration: time.Millisecond}, new(true)
	refused := s.FailedWith(s.Begin(how), v1alpha1.ReasonPauseTooLong).Status.Source.Pause
	assert.Empty(t, refused.Steps, "it was frozen")
	assert.Zero(t, refused.SlowedToMillicores, "it was slowed in vain")

	how.MaxPause.Duration = time.Hour
	m, moved := s.Succeeded(s.Begin(how), v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, 8080), before)
	pause := m.Status.Source.Pause
	assert.Equal(t, node.Status.Tracking, pause.Tracking)
	assert.Positive(t, pause.PredictedMilliseconds)
	var names []string
	var sum int64
	for _, step := range pause.Steps {
		names, sum = append(names, step.Name), sum+step.Microseconds
	}
	assert.Subset(t, names, []string{"freeze", "dump", "deliver", "restore", "commit"})
	assert.InDelta(t, m.Status.FrozenMilliseconds, sum/1000, 2)
}

func TestThePredictionCountsProcessesSharedPagesAndAKeptName(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	predicted := func(pod *corev1.Pod, keepName bool) time.Duration {
		how := Live(pod, Node2.Name)
		how.MaxPause, how.KeepName = &metav1.Duration{Duration: time.Millisecond}, &keepName
		pause := s.FailedWith(s.Begin(how), v1alpha1.ReasonPauseTooLong).Status.Source.Pause
		return time.Duration(pause.PredictedMilliseconds) * time.Millisecond
	}
	running := func(name, script string) *corev1.Pod {
		pod := WithoutInterim(SubjectPod(name))
		pod.Spec.Containers[0].Command = []string{"sh", "-c", script + "\ntouch /ready; exec sleep 9999"}
		pod.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{Exec: Script("test -e /ready")})
		pod.Spec.TerminationGracePeriodSeconds = new(int64(1))
		return s.Start(pod)
	}

	assert.Greater(t, predicted(running("named", ":"), true), 1700*time.Millisecond)
	assert.Greater(t, predicted(running("crowded", "for i in $(seq 500); do sleep 9999 & done"), false), 2*time.Second)
	const forks = `text=$(head -c 32000000 /dev/zero | tr '\0' x); for i in $(seq 24); do (sleep 9999; :) & done`
	assert.Greater(t, predicted(running("forked", forks), false), 1500*time.Millisecond)
}

func TestAPodThatWritesTooFastIsSlowedOnlyIfAllowed(t *testing.T) {
	Long(t)
	WithAgentFlags(t, Node1, "--bandwidth=16Mi")
	s := NewSpace(t)
	pod := s.Start(SubjectPod("scribbler", "-memory=64", "-scribble"))
	before := s.State(pod)
	id := strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
	limit := func() string {
		return On(t, Node1, `find /sys/fs/cgroup/ -path "*$1*" \( -name cpu.max -o -name cpu.cfs_quota_us \) -exec cat {} + 2>/dev/null || :`, id)
	}
	own := limit()
	require.NotEmpty(t, own)

	how := Live(pod, Node2.Name)
	how.MaxPause = &metav1.Duration{Duration: 3 * time.Second}
	refused := s.FailedWith(s.Begin(how), v1alpha1.ReasonPauseTooLong).Status.Source.Pause
	assert.Empty(t, refused.Steps, "it was frozen")
	assert.Zero(t, refused.SlowedToMillicores)

	how.AllowSlowdown = new(true)
	m := s.Begin(how)
	Eventually(t, func() error { return Expect(limit() != own, "the pod is not slowed") })
	require.NoError(t, Node1.Services.Kill(cluster.Agent))
	Eventually(t, func() error { return Expect(limit() == own, "the pod is still slowed") })

	m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, 8080), before)
	assert.Positive(t, m.Status.Source.Pause.SlowedToMillicores)
	assert.LessOrEqual(t, m.Status.Source.Pause.PredictedMilliseconds, how.MaxPause.Milliseconds())
	assert.Less(t, m.Status.Source.FrozenSentBytes, int64(48<<20))
}
