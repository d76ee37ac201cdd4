package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

func TestSessionsAreEndedAndProbesWaitedFor(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		pod := onRuntime(subjectPod("visited"))
		// One of the two always runs.
		slow := func(seconds string) *corev1.Probe {
			return &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: script("sleep " + seconds)}, PeriodSeconds: 1, TimeoutSeconds: 5, FailureThreshold: 30}
		}
		pod.Spec.Containers[0].ReadinessProbe, pod.Spec.Containers[0].LivenessProbe = slow("1.7"), slow("2.3")
		pod = s.start(pod)
		before := s.state(pod)
		session := lab.Kubectl(t.Context(), "-n", s.namespace, "exec", pod.Name, "--", "sh", "-c", "trap '' HUP; wget -qO- 127.0.0.1:8080/hit/exec; sleep 9999; :")
		require.NoError(t, session.Start())
		s.kubectl("debug", pod.Name, "--image="+subjectImage, "--image-pull-policy=Never", "--target=main", "--", "sleep", "9999")
		await(s, pod, "being debugged", func(pod *corev1.Pod) bool {
			return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Running != nil
		})
		eventually(t, func() error { return expect(s.state(pod).Hits["exec"] == 1, "the exec has not begun") })

		m, moved := s.succeeded(s.begin(spec{PodName: pod.Name}), v1alpha1.StrategyLive)

		s.requireSame(addressOf(moved, subjectPort), before)
		assert.EqualValues(t, 1, m.Status.Attempt, s.events(m))
		assert.EqualValues(t, 2, m.Status.Source.EndedSessions)
		assert.Error(t, session.Wait())
	})
}

func TestAContainerThatIsStartingIsWaitedFor(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := subjectPod("starting")
	pod.Spec.Containers[0].StartupProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: script("test -e /started")}, PeriodSeconds: 1, FailureThreshold: 999}
	s.create(pod)
	pod = await(s, pod, "running", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })
	before := s.state(pod)
	m := await(s, s.begin(live(pod, "")), "taken up", func(m *migration) bool { return strings.Contains(m.Status.Message, "has not started") })

	s.shell(pod, "main", "touch /started")

	_, moved := s.succeeded(m, v1alpha1.StrategyLive)
	s.requireSame(addressOf(moved, subjectPort), before)
}

func TestAFinishedContainerStaysFinished(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := subjectPod("partly")
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	for name, code := range map[string]string{"done": "0", "failed": "3"} {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Image: subjectImage, Command: script("echo >>/runs/" + name + "; exit " + code).Command})
	}
	mount(pod, "runs", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.create(pod)
	finished := func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodRunning && replacement.Finished(pod).String() == `{"done":0,"failed":3}`
	}
	pod = await(s, pod, "partly finished", finished)
	before := s.state(pod)

	for _, to := range []string{node2.Name, node3.Name} {
		m := s.awaitPhase(s.begin(live(pod, to)), v1alpha1.PhaseSucceeded)
		pod.Name = m.Status.TargetPod
		pod = await(s, pod, "as finished as before", finished)
		s.requireSame(addressOf(pod, subjectPort), before)
		assert.Equal(t, "2", s.shell(pod, "main", "cat /runs/* | wc -l"), "each has run once")
		s.requireNothingLeft(m)
	}
}
