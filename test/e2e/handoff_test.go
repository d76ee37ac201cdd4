package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func handoff(pod *corev1.Pod) Spec {
	return Spec{PodName: pod.Name, Terms: Terms{Strategy: v1alpha1.StrategyHandoff}}
}

// record keeps every version of the listed kind in the namespace, in order,
// until stop is called.
func record[T client.Object](s *Space, list client.ObjectList) (stop func() []T) {
	s.Helper()
	watch, err := API.Watch(context.Background(), list, client.InNamespace(s.Namespace))
	require.NoError(s, err)
	s.Cleanup(watch.Stop)
	var versions []T
	var watching sync.WaitGroup
	watching.Go(func() {
		for event := range watch.ResultChan() {
			if version, ok := event.Object.(T); ok {
				versions = append(versions, version)
			}
		}
	})
	return func() []T {
		watch.Stop()
		watching.Wait()
		return versions
	}
}

func TestAHandoffStartsTheReplacementFirst(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	witness := s.Start(SubjectPod("witness"))
	template := SubjectPod("web")
	template.Spec.RuntimeClassName = nil
	template.Spec.TerminationGracePeriodSeconds = new(int64(77))
	template.Spec.Containers[0].ReadinessProbe = EverySecond(corev1.ProbeHandler{HTTPGet: HTTPHit("ready")})
	template.Spec.Containers[0].Lifecycle = &corev1.Lifecycle{PreStop: &corev1.LifecycleHandler{
		Exec: Script("wget -qO- " + AddressOf(witness, SubjectPort) + "/hit/preStop-$(hostname)"),
	}}
	s.Create(DeploymentOf(template, 1))
	old := &s.AwaitPods(2)[0]
	service := s.Expose("web")
	endpoints, pods := record[*discoveryv1.EndpointSlice](s, &discoveryv1.EndpointSliceList{}), record[*corev1.Pod](s, &corev1.PodList{})
	asked := s.KeepAsking(http.MethodGet, service, "/hit/client")

	m, replacement := s.Succeeded(s.Begin(handoff(old)), v1alpha1.StrategyHandoff)

	answers, errs := asked()
	assert.Empty(t, errs)
	assert.Equal(t, s.State(replacement).Instance, answers[len(answers)-1])
	assert.Empty(t, m.Status.Reason)
	assert.Equal(t, old.OwnerReferences, replacement.OwnerReferences)
	assert.Nil(t, replacement.Spec.RuntimeClassName)
	assert.Equal(t, 1, s.State(witness).Hits["preStop-"+old.Name])
	assert.True(t, slices.ContainsFunc(pods(), func(pod *corev1.Pod) bool {
		return pod.UID == old.UID && pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds == 77
	}), "the old pod had its whole grace period")
	versions := endpoints()
	require.Greater(t, len(versions), 2)
	for _, slice := range versions {
		assert.True(t, slices.ContainsFunc(slice.Endpoints, func(e discoveryv1.Endpoint) bool { return *e.Conditions.Ready }), "no ready endpoint in %v", slice.Endpoints)
	}
	s.AwaitPods(2)
}

// requireNoOverlap requires that the containers of two pods never ran at once.
func requireNoOverlap(t *testing.T, versions []*corev1.Pod) {
	t.Helper()
	running, ever := map[string]bool{}, map[string]bool{}
	for _, pod := range versions {
		delete(running, pod.Name)
		if statuses := pod.Status.ContainerStatuses; len(statuses) > 0 && statuses[0].State.Running != nil {
			running[pod.Name], ever[pod.Name] = true, true
		}
		require.LessOrEqual(t, len(running), 1, "running at once: %v", running)
	}
	assert.Len(t, ever, 2)
}

func TestAPodThatMustNotRunTwiceStopsFirst(t *testing.T) {
	t.Parallel()
	t.Run("Recreate", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		deployment := DeploymentOf(SubjectPod("single"), 1)
		deployment.Spec.Strategy.Type = appsv1.RecreateDeploymentStrategyType
		s.Create(deployment)
		old := &s.AwaitPods(1)[0]
		pods := record[*corev1.Pod](s, &corev1.PodList{})
		_, replacement := s.Succeeded(s.Begin(handoff(old)), v1alpha1.StrategyHandoff)
		assert.Equal(t, replacement.Name, s.AwaitPods(1)[0].Name)
		requireNoOverlap(t, pods())
	})
	t.Run("Job", func(t *testing.T) {
		t.Parallel()
		s := NewSpace(t)
		job := startJob(s, SubjectPod("job"))
		old := &s.AwaitPods(1)[0]
		pods := record[*corev1.Pod](s, &corev1.PodList{})
		_, replacement := s.Succeeded(s.Begin(handoff(old)), v1alpha1.StrategyHandoff)
		requireNoOverlap(t, pods())
		finishJob(s, job, replacement)
	})
}

func TestTheExampleHandsItsStateOver(t *testing.T) {
	Long(t)
	t.Parallel()
	for name, disturbed := range map[string]bool{"undisturbed": false, "the first replacement is deleted": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			manifest, err := os.ReadFile("../../examples/handoff/counter.yaml")
			require.NoError(t, err)
			if disturbed {
				manifest = bytes.Replace(manifest, []byte("--handover-delay=0s"), []byte("--handover-delay=5s"), 1)
			}
			apply := Lab.Kubectl(t.Context(), "-n", s.Namespace, "apply", "-f", "-")
			apply.Stdin = bytes.NewReader(manifest)
			require.NoError(t, apply.Run())
			old := &s.AwaitPods(1)[0]
			service := net.JoinHostPort(s.Kubectl("get", "service", "counter", "-o", "jsonpath={.spec.clusterIP}"), "80")
			s.AwaitListener(service)
			asked := s.KeepAsking(http.MethodPost, service, "/increment")

			m, attempts := s.Begin(handoff(old)), 1
			if disturbed {
				m, attempts = Await(s, m, "calling the hook", func(m *Migration) bool { return m.Status.HandoffPeerIP != "" }), 2
				require.NoError(t, API.Delete(t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: m.Status.TargetPod}}))
			}
			m, replacement := s.Succeeded(m, v1alpha1.StrategyHandoff)

			answers, errs := asked()
			assert.Empty(t, errs)
			assert.EqualValues(t, attempts, m.Status.Attempt)
			assert.Contains(t, replacement.Spec.Containers[0].Env, corev1.EnvVar{Name: v1alpha1.EnvPredecessor, Value: old.Status.PodIP})
			var answer struct {
				Count int
				Pod   string
			}
			for i, text := range answers {
				require.NoError(t, json.Unmarshal([]byte(text), &answer))
				require.Equal(t, i+1, answer.Count, "a write was lost or repeated")
			}
			assert.Equal(t, replacement.Name, answer.Pod)
			s.AwaitPods(1)
		})
	}
}

func TestAHookThatDoesNotAgreeLeavesTheOldPodServing(t *testing.T) {
	Long(t)
	t.Parallel()
	for hook, cause := range map[string]string{"refuse": `409: "not now"`, "redirect": "307", "flood": "500", "hang": "hook"} {
		t.Run(hook, func(t *testing.T) {
			t.Parallel()
			s := NewSpace(t)
			pod := SubjectPod("stubborn")
			pod.Annotations = map[string]string{v1alpha1.AnnotationHandoff: "8080/" + hook}
			pod = s.Start(pod)
			instance := s.State(pod).Instance
			asked := s.KeepAsking(http.MethodGet, s.Expose("stubborn"), "/hit/client")

			how := handoff(pod)
			how.TimeoutSeconds = 45
			m := requireRefused(s, pod, how, v1alpha1.ReasonHandoffRefused)

			answers, errs := asked()
			assert.Empty(t, errs)
			assert.Equal(t, []string{instance}, slices.Compact(answers), "only the old pod served")
			assert.Contains(t, m.Status.Message, cause)
			assert.Less(t, len(m.Status.Message), 1024)
			assert.Zero(t, s.State(pod).Hits["redirected"])
			s.AwaitPods(1)
		})
	}
}
