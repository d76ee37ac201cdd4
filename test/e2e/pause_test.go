package e2e

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// These tests stop a migration inside its pause, and do something to it there.

func TestProbesKillNeitherCopyInALongPause(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := SubjectPod("probed", "--grpc=:9090")
	pod.Spec.Containers[0].StartupProbe = &corev1.Probe{PeriodSeconds: 1, FailureThreshold: 100, ProbeHandler: corev1.ProbeHandler{HTTPGet: HTTPHit("started")}}
	pod.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{HTTPGet: HTTPHit("ready")})
	for name, handler := range map[string]corev1.ProbeHandler{
		"http": {HTTPGet: HTTPHit("live")},
		"tcp":  {TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(SubjectPort)}},
		"grpc": {GRPC: &corev1.GRPCAction{Port: 9090}},
		"exec": {Exec: Script("true")},
	} {
		startup := &corev1.Probe{ProbeHandler: handler, PeriodSeconds: 1, FailureThreshold: 100}
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: name, Image: SubjectImage, Command: []string{"sleep", "9999"}, StartupProbe: startup, LivenessProbe: EverySecond(handler),
		})
	}
	pod = s.Start(pod)
	before := s.State(pod)
	stall := StallAt(t, Node1, AfterDump)

	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	m = Await(s, m, "placed", func(m *Migration) bool { return m.Status.TargetPod != "" })
	for node, name := range map[*cluster.Machine]string{Node1: pod.Name, Node2: m.Status.TargetPod} {
		since := passedProbes(s, node, name)
		Eventually(t, func() error {
			return Expect(passedProbes(s, node, name) >= since+10, "the probes of %s do not pass", name)
		})
		output, err := s.Try("exec", name, "-c", "main", "--", "echo", "a user's command")
		require.Error(t, err, "only probes and hooks are answered")
		assert.Contains(t, output, "the pod is being migrated")
	}
	assert.Zero(t, Restarts(s.Pod(pod.Name)))
	stall.Lift()

	_, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	after := s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Zero(t, Restarts(moved))
	assert.Greater(t, after.LongestGap, time.Second, "the pause was a long one")
}

// passedProbes reads from a kubelet's metrics how many of a pod's probes have passed.
func passedProbes(s *Space, node *cluster.Machine, pod string) (passed int) {
	for line := range strings.Lines(s.Kubectl("get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/metrics/probes")) {
		if strings.HasPrefix(line, "prober_probe_total") && strings.Contains(line, `namespace="`+s.Namespace+`",pod="`+pod+`"`) {
			count, err := strconv.Atoi(strings.Fields(line)[1])
			require.NoError(s, err)
			if strings.Contains(line, `result="successful"`) {
				passed += count
			}
		}
	}
	return passed
}

func TestAPassingFaultIsRetriedLive(t *testing.T) {
	Long(t)
	for name, fault := range map[string]struct {
		stallOn *cluster.Machine
		stage   string
		cause   func(*Space, *Migration)
	}{
		"the source agent dies in the dump":    {Node1, AfterDump, func(s *Space, _ *Migration) { Restart(s.T, Node1, cluster.Agent) }},
		"the target agent dies in the restore": {Node2, AfterRestore, func(s *Space, _ *Migration) { Restart(s.T, Node2, cluster.Agent) }},
		"the replacement is deleted": {Node1, AfterDump, func(s *Space, m *Migration) {
			s.Kubectl("delete", "pod", m.Status.TargetPod, "--wait=false")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := NewSpace(t)
			pod := SubjectPod("retried")
			w := s.Witness(pod)
			pod = s.Start(pod)
			before := s.State(pod)
			stall := StallAt(t, fault.stallOn, fault.stage)

			m := s.Begin(Spec{PodName: pod.Name, TargetNode: Node2.Name})
			stall.AwaitReached()
			fault.cause(s, s.AwaitPhase(m, v1alpha1.PhaseCopying))
			stall.Lift()

			m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
			assert.EqualValues(t, 2, m.Status.Attempt)
			s.RequireSame(AddressOf(moved, SubjectPort), before)
			s.AwaitPods(1)
			w.CheckGuarantees(m)
		})
	}
}

func TestDeletingTheMigrationBeforeTheCommitCancelsIt(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(SubjectPod("cancelled"))
	before := s.State(pod)
	conn := s.DialSubject(pod)
	stall := StallAt(t, Node2, AfterRestore)

	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	require.NoError(t, API.Delete(t.Context(), m))
	m = s.AwaitPhase(m, v1alpha1.PhaseUndoing)
	assert.Equal(t, before.Instance, s.AskOver(conn), "the source thaws without waiting for the target")

	// The restore still hangs, and is killed.
	s.Kubectl("wait", "--for=delete", "podmigration/"+m.Name, "--timeout="+Patience.String())
	s.RequireRunsOn(pod, before)
	s.RequireNodesClean(m)
	s.AwaitPods(1)
}

func TestAnAgentThatIsStoppedThawsItsPodFirst(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(SubjectPod("spared"))
	before := s.State(pod)
	stall := StallAt(t, Node2, AfterRestore)

	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	start := Stop(t, Node1, cluster.Agent)

	s.RequireRunsOn(pod, before)
	assert.Equal(t, "ok", s.Shell(pod, "main", "echo ok"))
	require.NoError(t, API.Delete(t.Context(), m))
	start()
	s.Kubectl("wait", "--for=delete", "podmigration/"+m.Name, "--timeout="+Patience.String())
}

func TestAMoveOutlastsARestartOfContainerdOnBothNodes(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("outlasting"))
	before := s.State(pod)
	stall := StallAt(t, Node1, AfterDump)

	m := s.Begin(Live(pod, Node2.Name))
	stall.AwaitReached()
	for _, node := range []*cluster.Machine{Node1, Node2} {
		Restart(t, node, cluster.Containerd)
		Eventually(t, func() error { _, err := node.Run(t.Context(), "ctr", "version"); return err })
	}
	stall.Lift()

	m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(t, 1, m.Status.Attempt)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	assert.Zero(t, Restarts(moved))
}

func TestAutoHandsOffOnceLiveAttemptsAreSpent(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	AtCRIUStage(t, Node2, AfterRestore, "exit 1")
	pod := s.Start(SubjectPod("spent"))
	before := s.State(pod)

	m, replacement := s.Succeeded(s.Begin(Spec{PodName: pod.Name, TargetNode: Node2.Name, AllowRestart: true}), v1alpha1.StrategyHandoff)

	assert.Equal(t, v1alpha1.ReasonRestoreFailed, m.Status.Reason)
	assert.EqualValues(t, 4, m.Status.Attempt)
	assert.NotEqual(t, before.Instance, s.State(replacement).Instance)
}
