package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestANamespaceOptsItsNewPodsIn(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	admitted := func(change func(*corev1.Pod)) *corev1.Pod {
		pod := StockPodOn("subject", Node1)
		pod.Namespace = s.Namespace
		change(pod)
		require.NoError(t, API.Create(t.Context(), pod, client.DryRunAll))
		return pod
	}
	plain := func(*corev1.Pod) {}
	assert.Nil(t, admitted(plain).Spec.RuntimeClassName)

	s.Kubectl("label", "namespace", s.Namespace, v1alpha1.LabelRuntime+"=true")
	Eventually(t, func() error { return Expect(admitted(plain).Spec.RuntimeClassName != nil, "a new pod is not opted in") })
	for name, change := range map[string]func(*corev1.Pod){
		"opted out": func(pod *corev1.Pod) { pod.Labels[v1alpha1.LabelRuntime] = "false" },
		"Windows":   func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{corev1.LabelOSStable: "windows"} },
		"of a DaemonSet": func(pod *corev1.Pod) {
			pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "DaemonSet", Name: "set", UID: "1"}}
		},
	} {
		assert.Nil(t, admitted(change).Spec.RuntimeClassName, name)
	}

	pod := s.Start(StockPodOn("subject", Node1))
	assert.Equal(t, "true", pod.Spec.NodeSelector[v1alpha1.LabelRuntime], "the RuntimeClass's own selector is added too")
	m, _ := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)
	assert.Equal(t, v1alpha1.EngineCRIU, m.Status.Engine)
}
