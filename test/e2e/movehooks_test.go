package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/hooks"
	. "drover.dev/drover/test/harness"
)

func withMoveHooks(before string) *corev1.Pod {
	pod := SubjectPod("hooked")
	pod.Annotations = map[string]string{v1alpha1.AnnotationBeforeMove: "8080" + before, v1alpha1.AnnotationAfterMove: "8080/hooks/after"}
	return pod
}

func awaitCalls[T any](s *Space, pod *corev1.Pod, hook string, count int) (calls []T) {
	s.Helper()
	Eventually(s.T, func() error {
		calls = getJSON[[]T](s, pod, "/hooks/"+hook)
		return Expect(len(calls) >= count, "the hook %s had %d calls", hook, len(calls))
	})
	return calls
}

func TestHooksDelayAMoveAndTellOfIt(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(withMoveHooks("/hooks/wait"))
	s.State(pod)

	m := s.Begin(Live(pod, Node2.Name))
	departure := awaitCalls[hooks.Departure](s, pod, "wait", 2)[0]
	assert.Equal(t, []string{m.Name, Node2.Name}, []string{departure.Migration, departure.Node})
	assert.Zero(t, s.AwaitPhase(m, v1alpha1.PhaseCopying).Status.FrozenMilliseconds)
	s.Get(AddressOf(pod, SubjectPort), "/hooks/agree")
	m, moved := s.Succeeded(m, v1alpha1.StrategyLive)

	ips := []string{moved.Status.PodIPs[0].IP, moved.Status.PodIPs[1].IP}
	assert.Equal(t, []hooks.Arrival{{Migration: m.Name, Moved: true, Name: moved.Name, UID: string(moved.UID), Node: Node2.Name, IP: ips[0], IPs: ips}},
		awaitCalls[hooks.Arrival](s, moved, "after", 1))
}

func TestAHookDeclinesAMove(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(withMoveHooks("/refuse"))
	before := s.State(pod)

	m := s.FailedWith(s.Begin(Spec{PodName: pod.Name, AllowRestart: true}), v1alpha1.ReasonMoveDeclined)

	assert.Contains(t, m.Status.Message, "not now")
	s.RequireRunsOn(pod, before)
	assert.False(t, awaitCalls[hooks.Arrival](s, pod, "after", 1)[0].Moved)
}

func TestLogsGoOnIfAsked(t *testing.T) {
	Long(t)
	t.Parallel()
	for name, c := range map[string]struct {
		asked, keepName bool
	}{"by default": {}, "asked": {asked: true}, "asked, with its name": {true, true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			pod, want := SubjectPod("logger"), []string{"after"}
			if c.asked {
				pod.Annotations = map[string]string{v1alpha1.AnnotationKeepLogs: "true"}
			}
			pod = s.Start(pod)
			if instance := s.State(pod).Instance; c.asked {
				want = []string{"started", instance, "before", "after"}
			}
			s.Get(AddressOf(pod, SubjectPort), "/log/before")
			Eventually(t, func() error {
				return Expect(strings.HasSuffix(s.Kubectl("logs", pod.Name), "before"), "the line is not logged")
			})

			_, pod = s.Succeeded(s.Begin(Spec{PodName: pod.Name, KeepName: &c.keepName}), v1alpha1.StrategyLive)
			s.Get(AddressOf(pod, SubjectPort), "/log/after")

			Eventually(t, func() error {
				return Expect(strings.HasSuffix(s.Kubectl("logs", pod.Name), "after"), "the line is not logged")
			})
			require.Equal(t, want, strings.Fields(s.Kubectl("logs", pod.Name)))
		})
	}
}
