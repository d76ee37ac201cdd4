package test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"drover.dev/drover/api/v1alpha1"
)

// requireRefused requires a migration to fail, and the pod to run on untouched.
func (s *space) requireRefused(pod *corev1.Pod, how spec, reason v1alpha1.Reason) *migration {
	s.Helper()
	before := s.state(pod)
	m := s.failed(s.begin(how), reason)
	s.requireRunsOn(pod, before)
	assert.Zero(s, m.Status.CurrentSource().SentBytes)
	return m
}

func TestABadRequestFailsByName(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.start(subjectPod("stays"))
	pending := subjectPod("pending")
	pending.Spec.NodeName, pending.Spec.NodeSelector = "", map[string]string{"no": "such-node"}
	s.create(pending)

	s.failed(s.begin(spec{PodName: "nobody"}), v1alpha1.ReasonPodNotFound)
	s.failed(s.begin(spec{PodName: pending.Name}), v1alpha1.ReasonPodNotRunning)
	s.requireRefused(pod, spec{PodName: pod.Name, TargetNode: "node9"}, v1alpha1.ReasonTargetNotFound)
	s.requireRefused(pod, spec{PodName: pod.Name, TargetNode: node1.Name}, v1alpha1.ReasonTargetIsSource)
	s.kubectl("annotate", "pod", pod.Name, v1alpha1.AnnotationHandoff+"=example.org/path")
	m := s.requireRefused(pod, spec{PodName: pod.Name, Strategy: v1alpha1.StrategyHandoff}, v1alpha1.ReasonInvalidAnnotation)
	assert.Empty(t, m.Status.TargetPod, "no pod was created")

	assert.ErrorContains(t, api.Create(t.Context(), &migration{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "bad"}, Spec: spec{PodName: pod.Name, Strategy: "Teleport"},
	}), "spec.strategy")
	m = await(s, m, "there", func(*migration) bool { return true })
	m.Spec.TargetNode = node3.Name
	assert.ErrorContains(t, api.Update(t.Context(), m), "immutable")
}

func TestASecondMigrationOfAPodFails(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := subjectPod("wanted")
	// No other node suits it, so the first migration waits.
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	pod = s.start(pod)
	first := s.awaitPhase(s.begin(live(pod, "")), v1alpha1.PhaseScheduling)

	m := s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonAlreadyMigrating)
	assert.Contains(t, m.Status.Message, first.Name)
	assert.Regexp(t, "AlreadyMigrating +-\\n", s.kubectl("drover", "check", pod.Name), "an eviction would wait for that move")
}

func TestPodsTiedToTheirNodeAreRefused(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	template := subjectPod("daemon")
	template.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	daemons := &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: "daemon"},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: templateOf(template)},
	}
	s.create(daemons)
	daemon := &s.awaitPods(1)[0]
	s.requireRefused(daemon, spec{PodName: daemon.Name}, v1alpha1.ReasonDaemonSetPod)

	static := subjectPod("static")
	static.APIVersion, static.Kind, static.Namespace, static.Spec.RuntimeClassName = "v1", "Pod", s.namespace, nil
	manifest, err := yaml.Marshal(static)
	require.NoError(t, err)
	on(t, node1, `printf %s "$1" >/tmp/static.yaml; mv /tmp/static.yaml /etc/kubernetes/manifests/`, string(manifest))
	t.Cleanup(func() { on(t, node1, "rm /etc/kubernetes/manifests/static.yaml") })
	static = s.pod("static-" + node1.Name)
	s.requireRefused(static, spec{PodName: static.Name}, v1alpha1.ReasonStaticPod)
}

func TestACordonedOrFullTargetIsRefused(t *testing.T) {
	s := newSpace(t)
	pod := s.start(withMostOfANode(s, subjectPod("large")))
	uncordon := cordon(t, node2)
	s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonTargetUnschedulable)
	uncordon()

	s.fill(node2.Name)
	m := s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonTargetFull)
	assert.Contains(t, m.Status.Message, "Insufficient memory")
	s.awaitPods(2)
}

// withMostOfANode makes the pod request so much that no two such fit on a node.
func withMostOfANode(s *space, pod *corev1.Pod) *corev1.Pod {
	var node corev1.Node
	require.NoError(s, api.Get(s.Context(), client.ObjectKey{Name: node1.Name}, &node))
	most := resource.NewQuantity(node.Status.Allocatable.Memory().Value()/3*2, resource.BinarySI)
	pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *most}
	// The next test may need the room.
	s.Cleanup(func() {
		assert.NoError(s, api.DeleteAllOf(context.Background(), &corev1.Pod{}, client.InNamespace(s.namespace), client.GracePeriodSeconds(1)))
		eventually(s.T, func() error {
			var pods corev1.PodList
			err := api.List(context.Background(), &pods, client.InNamespace(s.namespace))
			return errors.Join(err, expect(len(pods.Items) == 0, "%d pods are left", len(pods.Items)))
		})
	})
	return pod
}

func (s *space) fill(node string) {
	filler := withMostOfANode(s, subjectPod("filler-"+node))
	filler.Spec.NodeName = node
	s.start(filler)
}

func TestACopyThatAdmissionWouldChangeIsRefused(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	pod := s.start(subjectPod("unlimited"))
	s.create(&corev1.LimitRange{ObjectMeta: metav1.ObjectMeta{Name: "defaults"}, Spec: corev1.LimitRangeSpec{Limits: []corev1.LimitRangeItem{{
		Type: corev1.LimitTypeContainer, Default: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")},
	}}}})
	eventually(t, func() error {
		probe := subjectPod("probe")
		probe.Namespace = s.namespace
		err := api.Create(t.Context(), probe, client.DryRunAll)
		return errors.Join(err, expect(len(probe.Spec.Containers[0].Resources.Limits) > 0, "the LimitRange does not apply yet"))
	})
	s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonAdmissionChangedPod)
}

func TestWhatBlocksTheReplacementIsNamed(t *testing.T) {
	t.Parallel()
	t.Run("quota", func(t *testing.T) {
		t.Parallel()
		s := newSpace(t)
		pod := s.start(subjectPod("only"))
		quota := &corev1.ResourceQuota{ObjectMeta: metav1.ObjectMeta{Name: "one"}, Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("1")}}}
		s.create(quota)
		await(s, quota, "counted", func(quota *corev1.ResourceQuota) bool { return quota.Status.Used.Pods().Value() == 1 })
		s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonQuotaExceeded)
	})
	t.Run("policy", func(t *testing.T) {
		t.Parallel()
		s := newSpace(t)
		pod := s.start(subjectPod("root"))
		s.kubectl("label", "namespace", s.namespace, "pod-security.kubernetes.io/enforce=restricted")
		eventually(t, func() error {
			probe := subjectPod("probe")
			probe.Namespace = s.namespace
			return expect(api.Create(t.Context(), probe, client.DryRunAll) != nil, "the policy does not apply yet")
		})
		m := s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonReplacementRejected)
		assert.Contains(t, m.Status.Message, "PodSecurity")
	})
	t.Run("image", func(t *testing.T) {
		t.Parallel()
		s := newSpace(t)
		pod := subjectPod("rare")
		name := "lab.local/" + s.namespace + ":1"
		pod.Spec.Containers[0].Image, pod.Spec.Containers[0].ImagePullPolicy = name, corev1.PullNever
		on(t, node1, `ctr -n k8s.io images tag "$1" "$2"`, subjectImage, name)
		pod = s.start(pod)
		s.requireRefused(pod, spec{PodName: pod.Name, TargetNode: node2.Name}, v1alpha1.ReasonImageUnavailable)

		// Now the target has another image under that name.
		on(t, node2, `ctr -n k8s.io images tag "$1" "$2"`, handoffImage, name)
		s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonImageMismatch)
	})
}
