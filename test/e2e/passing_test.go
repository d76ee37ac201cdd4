package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
	. "drover.dev/drover/test/harness"
)

func TestSessionsAreEndedAndProbesWaitedFor(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := onRuntime(SubjectPod("visited"))
		// One of the two always runs.
		slow := func(seconds string) *corev1.Probe {
			return &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: Script("sleep " + seconds)}, PeriodSeconds: 1, TimeoutSeconds: 5, FailureThreshold: 30}
		}
		pod.Spec.Containers[0].ReadinessProbe, pod.Spec.Containers[0].LivenessProbe = slow("1.7"), slow("2.3")
		pod = s.Start(pod)
		before := s.State(pod)
		session := Lab.Kubectl(t.Context(), "-n", s.Namespace, "exec", pod.Name, "--", "sh", "-c", "trap '' HUP; wget -qO- 127.0.0.1:8080/hit/exec; sleep 9999; :")
		require.NoError(t, session.Start())
		s.Kubectl("debug", pod.Name, "--image="+SubjectImage, "--image-pull-policy=Never", "--target=main", "--", "sleep", "9999")
		Await(s, pod, "being debugged", func(pod *corev1.Pod) bool {
			return len(pod.Status.EphemeralContainerStatuses) == 1 && pod.Status.EphemeralContainerStatuses[0].State.Running != nil
		})
		Eventually(t, func() error { return Expect(s.State(pod).Hits["exec"] == 1, "the exec has not begun") })

		m, moved := s.Succeeded(s.Begin(Spec{PodName: pod.Name}), v1alpha1.StrategyLive)

		s.RequireSame(AddressOf(moved, SubjectPort), before)
		assert.EqualValues(t, 1, m.Status.Attempt, s.Events(m))
		assert.EqualValues(t, 2, m.Status.Source.EndedSessions)
		assert.Error(t, session.Wait())
	})
}

func TestAContainerThatIsStartingIsWaitedFor(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("starting")
	pod.Spec.Containers[0].StartupProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{Exec: Script("test -e /started")}, PeriodSeconds: 1, FailureThreshold: 999}
	s.Create(pod)
	pod = Await(s, pod, "running", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })
	before := s.State(pod)
	m := Await(s, s.Begin(Live(pod, "")), "taken up", func(m *Migration) bool { return strings.Contains(m.Status.Message, "has not started") })

	s.Shell(pod, "main", "touch /started")

	_, moved := s.Succeeded(m, v1alpha1.StrategyLive)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
}

func TestAFinishedContainerStaysFinished(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("partly")
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	for name, code := range map[string]string{"done": "0", "failed": "3"} {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Image: SubjectImage, Command: Script("echo >>/runs/" + name + "; exit " + code).Command})
	}
	Mount(pod, "runs", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	s.Create(pod)
	finished := func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodRunning && replacement.Finished(pod).String() == `{"done":0,"failed":3}`
	}
	pod = Await(s, pod, "partly finished", finished)
	before := s.State(pod)

	for _, to := range []string{Node2.Name, Node3.Name} {
		m := s.AwaitPhase(s.Begin(Live(pod, to)), v1alpha1.PhaseSucceeded)
		pod.Name = m.Status.TargetPod
		pod = Await(s, pod, "as finished as before", finished)
		s.RequireSame(AddressOf(pod, SubjectPort), before)
		assert.Equal(t, "2", s.Shell(pod, "main", "cat /runs/* | wc -l"), "each has run once")
		s.RequireNothingLeft(m)
	}
}
