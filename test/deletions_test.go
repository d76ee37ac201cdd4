package test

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
)

func onDrover(pod *corev1.Pod) { pod.Spec.RuntimeClassName = new(v1alpha1.RuntimeClass) }

// requireHandoffAfter runs the example counter, has its pod deleted, and finds the count in the successor.
func (s *space) requireHandoffAfter(adjust func(*corev1.Pod), disrupt func(*corev1.Pod)) {
	s.Helper()
	manifest, err := os.ReadFile("../examples/handoff/counter.yaml")
	require.NoError(s, err)
	var deployment appsv1.Deployment
	require.NoError(s, yaml.Unmarshal(manifest, &deployment))
	template := &corev1.Pod{Spec: deployment.Spec.Template.Spec}
	adjust(template)
	deployment.Spec.Template.Spec = template.Spec
	s.create(&deployment)
	old := s.podOf("counter")
	for range 3 {
		_, err := request(s.Context(), http.MethodPost, addressOf(old, subjectPort), "/increment")
		require.NoError(s, err)
	}

	disrupt(old)

	eventually(s.T, func() error { return expect(len(s.migrations()) == 1, "no handoff has begun") })
	m := s.awaitPhase(&s.migrations()[0], v1alpha1.PhaseSucceeded)
	successor := s.pod(m.Status.TargetPod)
	assert.Equal(s, old.OwnerReferences, successor.OwnerReferences)
	var answer struct{ Count int }
	require.NoError(s, json.Unmarshal([]byte(s.get(addressOf(successor, subjectPort), "/count")), &answer))
	assert.Equal(s, 3, answer.Count)
}

func TestADeletedPodHandsOverToItsSuccessor(t *testing.T) {
	long(t)
	t.Parallel()
	for name, outliveSIGTERM := range map[string]func(*corev1.Pod){
		"on the Drover runtime": onDrover,
		"with a preStop hook": func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 25}}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSpace(t)
			s.requireHandoffAfter(outliveSIGTERM, func(pod *corev1.Pod) { require.NoError(t, api.Delete(t.Context(), pod)) })

			s.kubectl("scale", "deployment", "counter", "--replicas=0")
			eventually(t, func() error {
				return expect(slices.ContainsFunc(s.migrations(), func(m migration) bool { return m.Status.Reason == v1alpha1.ReasonNoSuccessor }), "a scale-down has no successor")
			})
		})
	}
}

func TestAPreemptedPodHandsOverToItsSuccessor(t *testing.T) {
	long(t)
	t.Parallel()
	s := newSpace(t)
	class := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Value: 1000}
	require.NoError(t, api.Create(t.Context(), class))
	t.Cleanup(func() { assert.NoError(t, api.Delete(context.Background(), class)) })

	s.requireHandoffAfter(onDrover, func(victim *corev1.Pod) {
		urgent := subjectPod("urgent")
		urgent.Spec.NodeName, urgent.Spec.PriorityClassName = "", class.Name
		urgent.Spec.NodeSelector = map[string]string{corev1.LabelHostname: victim.Spec.NodeName}
		urgent.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{LabelSelector: onlyApp("counter"), TopologyKey: corev1.LabelHostname}},
		}}
		s.create(urgent)
	})
	s.podOf("urgent")
}

func TestAPodThatATaintDeletesHandsOverToItsSuccessor(t *testing.T) {
	long(t)
	s := newSpace(t)
	controller := controllerPods(t)[0].Spec.NodeName
	node := lab.Nodes[slices.IndexFunc(lab.Nodes, func(node *cluster.Machine) bool { return node.Name != controller })]

	s.requireHandoffAfter(func(pod *corev1.Pod) { onDrover(preferring(node, pod)) }, func(pod *corev1.Pod) {
		require.Equal(t, node.Name, pod.Spec.NodeName)
		s.taint(node.Name, "example.com/broken:NoExecute")
	})
}
