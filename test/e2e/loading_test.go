package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	. "drover.dev/drover/test/harness"
)

func TestMemoryIsRightWhileItLoads(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.ResidentPod("loading", "ballast relay", "early-fork", "locked-parent")
	// A child with a copy of its own of the 192 MiB would not fit.
	LimitMemory(&pod.Spec.Containers[1], "280Mi")
	moveResidentsTwice(s, pod, func(*corev1.Pod) {})
}
