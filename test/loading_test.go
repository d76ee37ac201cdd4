package test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestMemoryIsRightWhileItLoads(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.residentPod("loading", "ballast relay", "early-fork", "locked-parent")
	// A child with a copy of its own of the 192 MiB would not fit.
	limitMemory(&pod.Spec.Containers[1], "280Mi")
	s.moveResidentsTwice(pod, func(*corev1.Pod) {})
}
