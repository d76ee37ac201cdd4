package e2e

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	lifecycle "k8s.io/api/lifecycle/v1alpha1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// askResponders makes the pod's first responder active. Kubernetes 1.37 serves and validates
// Evictions, but lacks the controller that would do this for an EvictionRequest.
func askResponders(s *Space, pod *corev1.Pod) *lifecycle.Eviction {
	s.Helper()
	require.Len(s, pod.Spec.EvictionResponders, 1)
	first := pod.Spec.EvictionResponders[0]
	asked := &lifecycle.Eviction{ObjectMeta: metav1.ObjectMeta{Name: "pod-1-" + pod.Name}}
	asked.Spec.Target.Pod = &lifecycle.EvictionPodReference{Name: pod.Name, UID: pod.UID}
	s.Create(asked)
	asked.Status = lifecycle.EvictionStatus{
		ObservedGeneration: new(asked.Generation),
		Requesters:         []lifecycle.Requester{{Name: "test.drover.dev/maintenance", Intent: lifecycle.RequesterIntentEviction}},
		TargetResponders: []lifecycle.TargetResponder{
			{Name: first.Name, Priority: first.Priority, State: lifecycle.ResponderStateActive},
			{Name: lifecycle.EvictionResponderImperativeEviction, Priority: new(int32(100)), State: lifecycle.ResponderStateInactive},
		},
		Responders: []lifecycle.ResponderStatus{{Name: first.Name, StartTime: new(metav1.Now())}, {Name: lifecycle.EvictionResponderImperativeEviction}},
	}
	require.NoError(s, API.Status().Update(s.Context(), asked))
	return asked
}

func TestDroverRespondsToAnEvictionRequest(t *testing.T) {
	if _, err := API.RESTMapper().KindFor(lifecycle.SchemeGroupVersion.WithResource("evictions")); meta.IsNoMatchError(err) {
		t.Skip("this Kubernetes has no EvictionRequests: make test-newest runs it")
	}
	Long(t)
	withStore(t, "")
	run := func(name string, test func(*Space)) {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(NewSpace(t)) })
	}
	completed := func(e *lifecycle.Eviction) bool { return e.Status.Responders[0].CompletionTime != nil }

	run("moves the pod", func(s *Space) {
		s.Create(DeploymentOf(SubjectPod("web"), 1))
		pod := s.PodOf("web")
		before := s.State(pod)

		asked := askResponders(s, pod)

		_, moved := s.Succeeded(migrationOf(s, pod), v1alpha1.StrategyLive)
		s.RequireSame(AddressOf(moved, SubjectPort), before)
		assert.Equal(s, pod.Spec.EvictionResponders, moved.Spec.EvictionResponders)
		Await(s, asked, "completed", completed)
		assert.Len(s, s.Migrations(), 1)
	})
	run("passes on a pod that cannot move", func(s *Space) {
		pod := pinned(SubjectPod("stuck"))
		pod.Annotations = map[string]string{v1alpha1.AnnotationEvictionTimeout: "3"}
		pod = s.Start(pod)

		asked := Await(s, askResponders(s, pod), "completed", completed)

		assert.Contains(s, *asked.Status.Responders[0].Message, "evicted without its state")
		assert.NoError(s, s.Evict(pod.Name), "as the last responder would")
	})
	run("gives the move up when the request is withdrawn", func(s *Space) {
		pod := s.Start(pinned(SubjectPod("stuck")))
		before := s.State(pod)
		asked := Await(s, askResponders(s, pod), "answered", func(e *lifecycle.Eviction) bool { return e.Status.Responders[0].HeartbeatTime != nil })
		require.False(s, completed(asked))
		require.True(s, slices.ContainsFunc(s.Migrations(), func(m Migration) bool { return m.Moving() }))

		asked.Status.Requesters[0].Intent = lifecycle.RequesterIntentWithdrawn
		asked.Status.TargetResponders[0].State = lifecycle.ResponderStateCanceled
		meta.SetStatusCondition(&asked.Status.Conditions, metav1.Condition{
			Type: string(lifecycle.EvictionConditionFailed), Status: metav1.ConditionTrue, Reason: string(lifecycle.EvictionConditionReasonCanceledDueToNoRequesters),
		})
		require.NoError(s, API.Status().Update(s.Context(), asked))

		Eventually(s.T, func() error { return Expect(len(s.Migrations()) == 0, "the migration is still there") })
		s.RequireRunsOn(pod, before)
	})
}
