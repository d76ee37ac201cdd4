package test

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
)

// These tests stop a migration inside its pause, and do something to it there.

func TestProbesKillNeitherCopyInALongPause(t *testing.T) {
	s := newSpace(t)
	pod := subjectPod("probed", "--grpc=:9090")
	pod.Spec.Containers[0].StartupProbe = &corev1.Probe{PeriodSeconds: 1, FailureThreshold: 100, ProbeHandler: corev1.ProbeHandler{HTTPGet: httpHit("started")}}
	pod.Spec.Containers[0].ReadinessProbe = everySecond(corev1.ProbeHandler{HTTPGet: httpHit("ready")})
	for name, handler := range map[string]corev1.ProbeHandler{
		"http": {HTTPGet: httpHit("live")},
		"tcp":  {TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt(subjectPort)}},
		"grpc": {GRPC: &corev1.GRPCAction{Port: 9090}},
		"exec": {Exec: script("true")},
	} {
		startup := &corev1.Probe{ProbeHandler: handler, PeriodSeconds: 1, FailureThreshold: 100}
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: name, Image: subjectImage, Command: []string{"sleep", "9999"}, StartupProbe: startup, LivenessProbe: everySecond(handler),
		})
	}
	pod = s.start(pod)
	before := s.state(pod)
	stall := stallAt(t, node1, afterDump)

	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	m = await(s, m, "placed", func(m *migration) bool { return m.Status.TargetPod != "" })
	for node, name := range map[*cluster.Machine]string{node1: pod.Name, node2: m.Status.TargetPod} {
		since := s.passedProbes(node, name)
		eventually(t, func() error {
			return expect(s.passedProbes(node, name) >= since+10, "the probes of %s do not pass", name)
		})
		output, err := s.try("exec", name, "-c", "main", "--", "echo", "a user's command")
		require.Error(t, err, "only probes and hooks are answered")
		assert.Contains(t, output, "the pod is being migrated")
	}
	assert.Zero(t, restarts(s.pod(pod.Name)))
	stall.lift()

	_, moved := s.succeeded(m, v1alpha1.StrategyLive)
	after := s.requireSame(addressOf(moved, subjectPort), before)
	assert.Zero(t, restarts(moved))
	assert.Greater(t, after.LongestGap, time.Second, "the pause was a long one")
}

// passedProbes reads from a kubelet's metrics how many of a pod's probes have passed.
func (s *space) passedProbes(node *cluster.Machine, pod string) (passed int) {
	for line := range strings.Lines(s.kubectl("get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/metrics/probes")) {
		if strings.HasPrefix(line, "prober_probe_total") && strings.Contains(line, `namespace="`+s.namespace+`",pod="`+pod+`"`) {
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
	long(t)
	for name, fault := range map[string]struct {
		stallOn *cluster.Machine
		stage   string
		cause   func(*space, *migration)
	}{
		"the source agent dies in the dump":    {node1, afterDump, func(s *space, _ *migration) { restart(s.T, node1, cluster.Agent) }},
		"the target agent dies in the restore": {node2, afterRestore, func(s *space, _ *migration) { restart(s.T, node2, cluster.Agent) }},
		"the replacement is deleted": {node1, afterDump, func(s *space, m *migration) {
			s.kubectl("delete", "pod", m.Status.TargetPod, "--wait=false")
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSpace(t)
			pod := subjectPod("retried")
			w := s.witness(pod)
			pod = s.start(pod)
			before := s.state(pod)
			stall := stallAt(t, fault.stallOn, fault.stage)

			m := s.begin(spec{PodName: pod.Name, TargetNode: node2.Name})
			stall.awaitReached()
			fault.cause(s, s.awaitPhase(m, v1alpha1.PhaseCopying))
			stall.lift()

			m, moved := s.succeeded(m, v1alpha1.StrategyLive)
			assert.EqualValues(t, 2, m.Status.Attempt)
			s.requireSame(addressOf(moved, subjectPort), before)
			s.awaitPods(1)
			w.checkGuarantees(m)
		})
	}
}

func TestDeletingTheMigrationBeforeTheCommitCancelsIt(t *testing.T) {
	s := newSpace(t)
	pod := s.start(subjectPod("cancelled"))
	before := s.state(pod)
	conn := s.dialSubject(pod)
	stall := stallAt(t, node2, afterRestore)

	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	require.NoError(t, api.Delete(t.Context(), m))
	m = s.awaitPhase(m, v1alpha1.PhaseUndoing)
	assert.Equal(t, before.Instance, s.askOver(conn), "the source thaws without waiting for the target")

	// The restore still hangs, and is killed.
	s.kubectl("wait", "--for=delete", "podmigration/"+m.Name, "--timeout="+patience.String())
	s.requireRunsOn(pod, before)
	s.requireNodesClean(m)
	s.awaitPods(1)
}

func TestAnAgentThatIsStoppedThawsItsPodFirst(t *testing.T) {
	s := newSpace(t)
	pod := s.start(subjectPod("spared"))
	before := s.state(pod)
	stall := stallAt(t, node2, afterRestore)

	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	start := stop(t, node1, cluster.Agent)

	s.requireRunsOn(pod, before)
	assert.Equal(t, "ok", s.shell(pod, "main", "echo ok"))
	require.NoError(t, api.Delete(t.Context(), m))
	start()
	s.kubectl("wait", "--for=delete", "podmigration/"+m.Name, "--timeout="+patience.String())
}

func TestAMoveOutlastsARestartOfContainerdOnBothNodes(t *testing.T) {
	s := newSpace(t)
	pod := s.start(subjectPod("outlasting"))
	before := s.state(pod)
	stall := stallAt(t, node1, afterDump)

	m := s.begin(live(pod, node2.Name))
	stall.awaitReached()
	for _, node := range []*cluster.Machine{node1, node2} {
		restart(t, node, cluster.Containerd)
		eventually(t, func() error { _, err := node.Run(t.Context(), "ctr", "version"); return err })
	}
	stall.lift()

	m, moved := s.succeeded(m, v1alpha1.StrategyLive)
	assert.EqualValues(t, 1, m.Status.Attempt)
	s.requireSame(addressOf(moved, subjectPort), before)
	assert.Zero(t, restarts(moved))
}

func TestAutoHandsOffOnceLiveAttemptsAreSpent(t *testing.T) {
	long(t)
	s := newSpace(t)
	atCRIUStage(t, node2, afterRestore, "exit 1")
	pod := s.start(subjectPod("spent"))
	before := s.state(pod)

	m, replacement := s.succeeded(s.begin(spec{PodName: pod.Name, TargetNode: node2.Name, AllowRestart: true}), v1alpha1.StrategyHandoff)

	assert.Equal(t, v1alpha1.ReasonRestoreFailed, m.Status.Reason)
	assert.EqualValues(t, 4, m.Status.Attempt)
	assert.NotEqual(t, before.Instance, s.state(replacement).Instance)
}
