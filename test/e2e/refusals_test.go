package e2e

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
	. "drover.dev/drover/test/harness"
)

// requireRefused requires a migration to fail, and the pod to run on untouched.
func requireRefused(s *Space, pod *corev1.Pod, how Spec, reason v1alpha1.Reason) *Migration {
	s.Helper()
	before := s.State(pod)
	m := s.FailedWith(s.Begin(how), reason)
	s.RequireRunsOn(pod, before)
	assert.Zero(s, m.Status.CurrentSource().SentBytes)
	return m
}

func TestABadRequestFailsByName(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("stays"))
	pending := SubjectPod("pending")
	pending.Spec.NodeName, pending.Spec.NodeSelector = "", map[string]string{"no": "such-node"}
	s.Create(pending)

	s.FailedWith(s.Begin(Spec{PodName: "nobody"}), v1alpha1.ReasonPodNotFound)
	s.FailedWith(s.Begin(Spec{PodName: pending.Name}), v1alpha1.ReasonPodNotRunning)
	requireRefused(s, pod, Spec{PodName: pod.Name, TargetNode: "node9"}, v1alpha1.ReasonTargetNotFound)
	requireRefused(s, pod, Spec{PodName: pod.Name, TargetNode: Node1.Name}, v1alpha1.ReasonTargetIsSource)
	s.Kubectl("annotate", "pod", pod.Name, v1alpha1.AnnotationHandoff+"=example.org/path")
	m := requireRefused(s, pod, Spec{PodName: pod.Name, Terms: Terms{Strategy: v1alpha1.StrategyHandoff}}, v1alpha1.ReasonInvalidAnnotation)
	assert.Empty(t, m.Status.TargetPod, "no pod was created")

	assert.ErrorContains(t, API.Create(t.Context(), &Migration{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "bad"}, Spec: Spec{PodName: pod.Name, Terms: Terms{Strategy: "Teleport"}},
	}), "spec.strategy")
	m = Await(s, m, "there", func(*Migration) bool { return true })
	m.Spec.TargetNode = Node3.Name
	assert.ErrorContains(t, API.Update(t.Context(), m), "immutable")
}

func TestASecondMigrationOfAPodFails(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("wanted")
	// No other node suits it, so the first migration waits.
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	pod = s.Start(pod)
	first := s.AwaitPhase(s.Begin(Live(pod, "")), v1alpha1.PhaseScheduling)

	m := requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonAlreadyMigrating)
	assert.Contains(t, m.Status.Message, first.Name)
	assert.Regexp(t, "AlreadyMigrating +-\\n", s.Kubectl("drover", "check", pod.Name), "an eviction would wait for that move")
}

func TestPodsTiedToTheirNodeAreRefused(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	template := SubjectPod("daemon")
	template.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	daemons := &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: "daemon"},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: template.Labels}, Template: TemplateOf(template)},
	}
	s.Create(daemons)
	daemon := &s.AwaitPods(1)[0]
	requireRefused(s, daemon, Spec{PodName: daemon.Name}, v1alpha1.ReasonDaemonSetPod)

	static := SubjectPod("static")
	static.APIVersion, static.Kind, static.Namespace, static.Spec.RuntimeClassName = "v1", "Pod", s.Namespace, nil
	manifest, err := yaml.Marshal(static)
	require.NoError(t, err)
	On(t, Node1, `printf %s "$1" >/tmp/static.yaml; mv /tmp/static.yaml /etc/kubernetes/manifests/`, string(manifest))
	t.Cleanup(func() { On(t, Node1, "rm /etc/kubernetes/manifests/static.yaml") })
	static = s.Pod("static-" + Node1.Name)
	requireRefused(s, static, Spec{PodName: static.Name}, v1alpha1.ReasonStaticPod)
}

func TestACordonedOrFullTargetIsRefused(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(withMostOfANode(s, SubjectPod("large")))
	uncordon := Cordon(t, Node2)
	requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonTargetUnschedulable)
	uncordon()

	fill(s, Node2.Name)
	m := requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonTargetFull)
	assert.Contains(t, m.Status.Message, "Insufficient memory")
	s.AwaitPods(2)
}

// withMostOfANode makes the pod request so much that no two such fit on a node.
func withMostOfANode(s *Space, pod *corev1.Pod) *corev1.Pod {
	var node corev1.Node
	require.NoError(s, API.Get(s.Context(), client.ObjectKey{Name: Node1.Name}, &node))
	most := resource.NewQuantity(node.Status.Allocatable.Memory().Value()/3*2, resource.BinarySI)
	pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: *most}
	// The next test may need the room.
	s.Cleanup(func() {
		assert.NoError(s, API.DeleteAllOf(context.Background(), &corev1.Pod{}, client.InNamespace(s.Namespace), client.GracePeriodSeconds(1)))
		Eventually(s.T, func() error {
			var pods corev1.PodList
			err := API.List(context.Background(), &pods, client.InNamespace(s.Namespace))
			return errors.Join(err, Expect(len(pods.Items) == 0, "%d pods are left", len(pods.Items)))
		})
	})
	return pod
}

func fill(s *Space, node string) {
	filler := withMostOfANode(s, SubjectPod("filler-"+node))
	filler.Spec.NodeName = node
	s.Start(filler)
}

func TestACopyThatAdmissionWouldChangeIsRefused(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(SubjectPod("unlimited"))
	s.Create(&corev1.LimitRange{ObjectMeta: metav1.ObjectMeta{Name: "defaults"}, Spec: corev1.LimitRangeSpec{Limits: []corev1.LimitRangeItem{{
		Type: corev1.LimitTypeContainer, Default: corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")},
	}}}})
	Eventually(t, func() error {
		probe := SubjectPod("probe")
		probe.Namespace = s.Namespace
		err := API.Create(t.Context(), probe, client.DryRunAll)
		return errors.Join(err, Expect(len(probe.Spec.Containers[0].Resources.Limits) > 0, "the LimitRange does not apply yet"))
	})
	requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonAdmissionChangedPod)
}

func TestWhatBlocksTheReplacementIsNamed(t *testing.T) {
	Long(t)
	t.Parallel()
	t.Run("quota", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		pod := s.Start(SubjectPod("only"))
		quota := &corev1.ResourceQuota{ObjectMeta: metav1.ObjectMeta{Name: "one"}, Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("1")}}}
		s.Create(quota)
		Await(s, quota, "counted", func(quota *corev1.ResourceQuota) bool { return quota.Status.Used.Pods().Value() == 1 })
		requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonQuotaExceeded)
	})
	t.Run("policy", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		pod := s.Start(SubjectPod("root"))
		s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce=restricted")
		Eventually(t, func() error {
			probe := SubjectPod("probe")
			probe.Namespace = s.Namespace
			return Expect(API.Create(t.Context(), probe, client.DryRunAll) != nil, "the policy does not apply yet")
		})
		m := requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonReplacementRejected)
		assert.Contains(t, m.Status.Message, "PodSecurity")
	})
	t.Run("image", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		pod := SubjectPod("rare")
		name := "lab.local/" + s.Namespace + ":1"
		pod.Spec.Containers[0].Image, pod.Spec.Containers[0].ImagePullPolicy = name, corev1.PullNever
		On(t, Node1, `ctr -n k8s.io images tag "$1" "$2"`, SubjectImage, name)
		pod = s.Start(pod)
		requireRefused(s, pod, Spec{PodName: pod.Name, TargetNode: Node2.Name}, v1alpha1.ReasonImageUnavailable)

		// Now the target has another image under that name.
		On(t, Node2, `ctr -n k8s.io images tag "$1" "$2"`, HandoffImage, name)
		requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonImageMismatch)
	})
}
