package test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

// carriedFixtures hold, by container, what CRIU alone drops or refuses. stops needs a process without other children.
var carriedFixtures = []string{
	"listener socket-options multicast socket-names senders idle-fifos terminals thread-files removed-folder lease thread-settings pid-counter semaphore-undo",
	"stops sleepers mdwe",
	"locked-memory",
}

func (s *space) carryingPod(name string) *corev1.Pod {
	pod := s.residentPod(name, carriedFixtures...)
	pod.Spec.Containers[2].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"IPC_LOCK"}}}
	return pod
}

func TestWhatCRIUDropsIsCarried(t *testing.T) {
	long(t)
	t.Parallel()
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		s.moveResidentsTwice(onRuntime(s.carryingPod("carried")), func(*corev1.Pod) {})
	})
}

func TestAnUndoneMoveChangesNothingThatIsCarried(t *testing.T) {
	long(t)
	atCRIUStage(t, node2, afterRestore, "exit 1")
	eachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := newSpace(t)
		pod := s.start(onRuntime(s.carryingPod("undone")))
		instances := s.residents(pod)

		s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonRestoreFailed)

		s.checkResidents(pod, instances)
	})
}

func TestAStandardInputThatHasEndedStaysSo(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("ended", "ended-input")
	pod.Spec.Containers[0].Stdin, pod.Spec.Containers[0].StdinOnce = true, true
	pod = s.start(pod)
	instances := s.residents(pod)
	// Its input ends at once, and the rest with the pod.
	go func(name string) { _, _ = s.try("attach", "--stdin", "--quiet", name) }(pod.Name)
	s.checkResidents(pod, instances)

	for _, node := range []string{node2.Name, node3.Name} {
		pod = s.move(pod, node)
		s.checkResidents(pod, instances)
	}
}
