package e2e

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func onDrover(pod *corev1.Pod) { pod.Spec.RuntimeClassName = new(v1alpha1.RuntimeClass) }

// requireHandoffAfter runs the example counter, has its pod deleted, and finds the count in the successor.
func requireHandoffAfter(s *Space, adjust func(*corev1.Pod), disrupt func(*corev1.Pod)) {
	s.Helper()
	manifest, err := os.ReadFile("../../examples/handoff/counter.yaml")
	require.NoError(s, err)
	var deployment appsv1.Deployment
	require.NoError(s, yaml.Unmarshal(manifest, &deployment))
	template := &corev1.Pod{Spec: deployment.Spec.Template.Spec}
	adjust(template)
	deployment.Spec.Template.Spec = template.Spec
	s.Create(&deployment)
	old := s.PodOf("counter")
	for range 3 {
		_, err := Request(s.Context(), http.MethodPost, AddressOf(old, SubjectPort), "/increment")
		require.NoError(s, err)
	}

	disrupt(old)

	Eventually(s.T, func() error { return Expect(len(s.Migrations()) == 1, "no handoff has begun") })
	m := s.AwaitPhase(&s.Migrations()[0], v1alpha1.PhaseSucceeded)
	successor := s.Pod(m.Status.TargetPod)
	assert.Equal(s, old.OwnerReferences, successor.OwnerReferences)
	var answer struct{ Count int }
	require.NoError(s, json.Unmarshal([]byte(s.Get(AddressOf(successor, SubjectPort), "/count")), &answer))
	assert.Equal(s, 3, answer.Count)
}

func TestADeletedPodHandsOverToItsSuccessor(t *testing.T) {
	Long(t)
	t.Parallel()
	for name, outliveSIGTERM := range map[string]func(*corev1.Pod){
		"on the Drover runtime": onDrover,
		"with a preStop hook": func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 25}}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			requireHandoffAfter(s, outliveSIGTERM, func(pod *corev1.Pod) { require.NoError(t, API.Delete(t.Context(), pod)) })

			s.Kubectl("scale", "deployment", "counter", "--replicas=0")
			Eventually(t, func() error {
				return Expect(slices.ContainsFunc(s.Migrations(), func(m Migration) bool { return m.Status.Reason == v1alpha1.ReasonNoSuccessor }), "a scale-down has no successor")
			})
		})
	}
}

func TestAPreemptedPodHandsOverToItsSuccessor(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	class := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace}, Value: 1000}
	require.NoError(t, API.Create(t.Context(), class))
	t.Cleanup(func() { assert.NoError(t, API.Delete(context.Background(), class)) })

	requireHandoffAfter(s, onDrover, func(victim *corev1.Pod) {
		urgent := SubjectPod("urgent")
		urgent.Spec.NodeName, urgent.Spec.PriorityClassName = "", class.Name
		urgent.Spec.NodeSelector = map[string]string{corev1.LabelHostname: victim.Spec.NodeName}
		urgent.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{LabelSelector: onlyApp("counter"), TopologyKey: corev1.LabelHostname}},
		}}
		s.Create(urgent)
	})
	s.PodOf("urgent")
}

func TestAPodThatATaintDeletesHandsOverToItsSuccessor(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	controller := ControllerPods(t)[0].Spec.NodeName
	node := Lab.Nodes[slices.IndexFunc(Lab.Nodes, func(node *cluster.Machine) bool { return node.Name != controller })]

	requireHandoffAfter(s, func(pod *corev1.Pod) { onDrover(Preferring(node, pod)) }, func(pod *corev1.Pod) {
		require.Equal(t, node.Name, pod.Spec.NodeName)
		taint(s, node.Name, "example.com/broken:NoExecute")
	})
}
