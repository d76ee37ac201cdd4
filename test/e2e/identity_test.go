package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestAProgramIsToldWhatItWasToldBefore(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		if engine.OnStockRuntime() {
			Long(t)
		}
		t.Parallel()
		s := NewSpace(t)
		moveResidentsTwice(s, onRuntime(s.ResidentPod("told", "identities listings start-times", "identities cpu-clocks")), func(*corev1.Pod) {})
	})
}

func TestAnOpenFileOnAClaimKeepsItsIdentity(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	volume, _ := s.Claim("data", corev1.ReadWriteOnce)
	pod := s.ResidentPod("claimant", "claim-identities identities start-times")
	Mount(pod, "claim", volume)
	moveResidentsTwice(s, pod, func(*corev1.Pod) {})
}

func TestANodeThatCannotKeepIdentitiesTakesOnlyPodsThatDoWithout(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	WithAgentFlags(t, Node2) // Restarts the agent at the end, when it finds the kernel's types again.
	On(t, Node2, "mount -t tmpfs hidden /sys/kernel/btf")
	t.Cleanup(func() { On(t, Node2, "umount /sys/kernel/btf") })
	WithAgentFlags(t, Node2)
	pod := s.Start(s.ResidentPod("holder", "identities"))
	instances := s.Residents(pod)

	m := s.FailedWith(s.Begin(Live(pod, Node2.Name)), v1alpha1.ReasonIncompatibleNode)

	assert.Regexp(t, `in container main, process 1 \(resident\) has "/held\d+" open.* add file-identity`, m.Status.Message)
	s.CheckResidents(pod, instances)
	s.Kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.FileIdentity))
	assert.Equal(t, instances, s.Residents(s.Move(pod, Node2.Name)))
}
