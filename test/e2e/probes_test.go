package e2e

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// probedPod returns a subject that says it does not lead, until it is told otherwise.
func probedPod(name string) *corev1.Pod {
	pod := SubjectPod(name, "--memory=1")
	pod.Annotations = map[string]string{
		v1alpha1.AnnotationConditionProbe: "8080/role/probe", v1alpha1.AnnotationProbePeriod: "200ms", v1alpha1.AnnotationProbeTimeout: "5",
	}
	return pod
}

// reply sets what the pod's probe answers. An empty text makes it fail.
func reply(s *Space, pod *corev1.Pod, text string) {
	s.Helper()
	s.Get(AddressOf(pod, SubjectPort), "/role/reply?text="+url.QueryEscape(text))
}

func conditionsReply(entries ...string) string {
	return `{"conditions": [` + strings.Join(entries, ", ") + `]}`
}

func entryOf(kind string, status corev1.ConditionStatus) string {
	return fmt.Sprintf(`{"type": %q, "status": %q, "reason": "Because", "message": "it says so"}`, kind, status)
}

func awaitCondition(s *Space, pod *corev1.Pod, kind corev1.PodConditionType, status corev1.ConditionStatus) *corev1.Pod {
	s.Helper()
	return Await(s, pod, fmt.Sprint(kind, " ", status), func(pod *corev1.Pod) bool {
		condition := v1alpha1.PodCondition(pod, kind)
		return condition == nil && status == "" || condition != nil && condition.Status == status
	})
}

func awaitEvent(s *Space, text string) {
	s.Helper()
	Eventually(s.T, func() error {
		return Expect(strings.Contains(s.Kubectl("get", "events"), text), "no event says %q", text)
	})
}

func TestAProbeSetsConditionsOnAnyRuntime(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	const warm = v1alpha1.ProbeConditionPrefix + "Warm"
	pod := probedPod("cache")
	pod.Spec.RuntimeClassName, pod.Spec.ReadinessGates = nil, []corev1.PodReadinessGate{{ConditionType: warm}}
	s.Create(pod)
	pod = awaitCondition(s, awaitCondition(s, pod, v1alpha1.ConditionLeader, corev1.ConditionFalse), corev1.ContainersReady, corev1.ConditionTrue)
	require.False(t, Ready(pod))

	reply(s, pod, conditionsReply(entryOf("Warm", corev1.ConditionTrue), entryOf("Ready", corev1.ConditionFalse)))
	pod = awaitCondition(s, s.Pod(pod.Name), v1alpha1.ConditionLeader, "")
	assert.Equal(t, "Because: it says so", v1alpha1.PodCondition(pod, warm).Reason+": "+v1alpha1.PodCondition(pod, warm).Message)

	// Each of these takes at least one more probe, and none may write.
	for text, cause := range map[string]string{
		"<html>": "not the JSON",
		conditionsReply(entryOf("Warm", corev1.ConditionFalse), entryOf("../Ready", corev1.ConditionFalse)): `the type "../Ready"`,
		conditionsReply(entryOf("Warm", "no")):             `the status of Warm is "no"`,
		conditionsReply() + strings.Repeat(" ", 40<<10):    "longer than 32768 bytes",
		conditionsReply(strings.Repeat(`{}, `, 16) + `{}`): "17 conditions",
	} {
		reply(s, pod, text)
		awaitEvent(s, cause)
	}
	assert.Equal(t, pod.ResourceVersion, s.Pod(pod.Name).ResourceVersion)

	reply(s, pod, "")
	awaitCondition(s, awaitCondition(s, pod, warm, corev1.ConditionUnknown), corev1.PodReady, corev1.ConditionFalse)
	s.Kubectl("annotate", "--overwrite", "pod", pod.Name, v1alpha1.AnnotationProbeFailureThreshold+"=often")
	awaitEvent(s, `"often" is not a number`)
	s.Kubectl("annotate", "pod", pod.Name, v1alpha1.AnnotationConditionProbe+"-")
	assert.True(t, v1alpha1.PodHas(awaitCondition(s, pod, warm, ""), corev1.ContainersReady), "the kubelet's conditions stay")
}

func TestAProbeCallsOnlyItsOwnPod(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	redirected := probedPod("redirected")
	redirected.Annotations[v1alpha1.AnnotationProbeFailureThreshold] = "1"
	redirected = awaitCondition(s, s.Start(redirected), v1alpha1.ConditionLeader, corev1.ConditionFalse)
	s.Kubectl("annotate", "--overwrite", "pod", redirected.Name, v1alpha1.AnnotationConditionProbe+"=8080/redirect")
	redirected = awaitCondition(s, redirected, v1alpha1.ConditionLeader, corev1.ConditionUnknown)
	assert.Contains(t, v1alpha1.PodCondition(redirected, v1alpha1.ConditionLeader).Message, "307")
	assert.Zero(t, s.State(redirected).Hits["redirected"])

	onHost := probedPod("on-host")
	onHost.Spec.HostNetwork, onHost.Spec.Containers[0].Args = true, []string{"--memory=1", "--listen=:18081"}
	onHost.Annotations[v1alpha1.AnnotationConditionProbe] = "18081/role/probe"
	s.Start(onHost)
	awaitEvent(s, "has no address of its own")
}
