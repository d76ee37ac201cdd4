package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
)

func TestAProgramIsToldWhatItWasToldBefore(t *testing.T) {
	t.Parallel()
	eachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		if engine == v1alpha1.EngineKubelet {
			long(t)
		}
		t.Parallel()
		s := newSpace(t)
		s.moveResidentsTwice(onRuntime(s.residentPod("told", "identities listings start-times", "identities cpu-clocks")), func(*corev1.Pod) {})
	})
}

func TestAnOpenFileOnAClaimKeepsItsIdentity(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	volume, _ := s.claim("data", corev1.ReadWriteOnce)
	pod := s.residentPod("claimant", "claim-identities identities start-times")
	mount(pod, "claim", volume)
	s.moveResidentsTwice(pod, func(*corev1.Pod) {})
}

func TestANodeThatCannotKeepIdentitiesTakesOnlyPodsThatDoWithout(t *testing.T) {
	long(t)
	s := newSpace(t)
	withAgentFlags(t, node2) // Restarts the agent at the end, when it finds the kernel's types again.
	on(t, node2, "mount -t tmpfs hidden /sys/kernel/btf")
	t.Cleanup(func() { on(t, node2, "umount /sys/kernel/btf") })
	withAgentFlags(t, node2)
	pod := s.start(s.residentPod("holder", "identities"))
	instances := s.residents(pod)

	m := s.failed(s.begin(live(pod, node2.Name)), v1alpha1.ReasonIncompatibleNode)

	assert.Regexp(t, `in container main, process 1 \(resident\) has "/held\d+" open.* add file-identity`, m.Status.Message)
	s.checkResidents(pod, instances)
	s.kubectl("annotate", "pod", pod.Name, allow.Annotation+"="+string(allow.FileIdentity))
	assert.Equal(t, instances, s.residents(s.move(pod, node2.Name)))
}
