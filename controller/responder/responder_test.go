package responder

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	lifecycle "k8s.io/api/lifecycle/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/admission"
	"drover.dev/drover/controller/eviction"
	"drover.dev/drover/controller/preflight"
)

type scene struct {
	*testing.T
	Reconciler
	pod   *corev1.Pod
	asked *lifecycle.Eviction
}

func newScene(t *testing.T, state lifecycle.ResponderStateType) *scene {
	s := &scene{T: t, pod: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web", UID: "old"},
		Spec:       corev1.PodSpec{RuntimeClassName: new(v1alpha1.RuntimeClass)}, Status: corev1.PodStatus{Phase: corev1.PodRunning},
	}, asked: &lifecycle.Eviction{
		ObjectMeta: metav1.ObjectMeta{Name: "pod-1-web"},
		Spec:       lifecycle.EvictionSpec{Target: lifecycle.EvictionTarget{Pod: &lifecycle.EvictionPodReference{Name: "web", UID: "old"}}},
		Status: lifecycle.EvictionStatus{
			TargetResponders: []lifecycle.TargetResponder{{Name: v1alpha1.EvictionResponder, State: state}},
			Responders:       []lifecycle.ResponderStatus{{Name: v1alpha1.EvictionResponder}},
		},
	}}
	scheme := runtime.NewScheme()
	require.NoError(t, errors.Join(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)))
	api := fake.NewClientBuilder().WithScheme(scheme).WithObjects(s.pod, s.asked).WithStatusSubresource(s.asked).
		WithIndex(&v1alpha1.PodMigration{}, v1alpha1.FieldPodName, func(m client.Object) []string { return []string{m.(*v1alpha1.PodMigration).Spec.PodName} }).Build()
	s.Evictions = &admission.Evictions{
		API: api, Cache: api, Settings: eviction.Settings{Stall: time.Hour}, Cluster: func(context.Context) (preflight.Cluster, error) { return preflight.Cluster{}, nil },
	}
	return s
}

// respond is as after an event of the pod's migration, and returns the migrations.
func (s *scene) respond() []v1alpha1.PodMigration {
	m := &v1alpha1.PodMigration{Spec: v1alpha1.PodMigrationSpec{PodName: s.pod.Name}}
	var all v1alpha1.PodMigrationList
	require.NoError(s, s.API.List(s.Context(), &all))
	if len(all.Items) > 0 {
		m = &all.Items[0]
	}
	for _, request := range s.concerned(s.Context(), m) {
		_, err := s.Reconcile(s.Context(), request)
		require.NoError(s, err)
	}
	require.NoError(s, errors.Join(s.API.List(s.Context(), &all), client.IgnoreNotFound(s.API.Get(s.Context(), client.ObjectKeyFromObject(s.asked), s.asked))))
	return all.Items
}

func TestDroverWaitsForItsTurn(t *testing.T) {
	assert.Empty(t, newScene(t, lifecycle.ResponderStateInactive).respond())
}

func TestAFailedMovePassesTheEvictionOn(t *testing.T) {
	s := newScene(t, lifecycle.ResponderStateActive)
	moves := s.respond()
	require.Len(t, moves, 1)
	assert.NotNil(t, s.asked.Status.Responders[0].HeartbeatTime)
	assert.Nil(t, s.asked.Status.Responders[0].CompletionTime)

	moves[0].Status = v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseFailed, Message: "No room", CompletionTime: new(metav1.Now())}
	require.NoError(t, s.API.Update(t.Context(), &moves[0]))
	assert.Len(t, s.respond(), 1)
	assert.NotNil(t, s.asked.Status.Responders[0].CompletionTime)
	assert.Contains(t, *s.asked.Status.Responders[0].Message, "No room")
}

func TestAnotherPodOfTheNameIsLeftAlone(t *testing.T) {
	s := newScene(t, lifecycle.ResponderStateActive)
	s.asked.Spec.Target.Pod.UID = "older"
	require.NoError(t, s.API.Update(t.Context(), s.asked))
	assert.Empty(t, s.respond())
	assert.NotNil(t, s.asked.Status.Responders[0].CompletionTime)
}

func TestAWithdrawalCancelsTheMoveWhileTheOldPodIsThere(t *testing.T) {
	s := newScene(t, lifecycle.ResponderStateActive)
	require.Len(t, s.respond(), 1)
	s.asked.Status.TargetResponders[0].State = lifecycle.ResponderStateCanceled
	require.NoError(t, s.API.Status().Update(t.Context(), s.asked))
	assert.Empty(t, s.respond())

	for _, podGone := range []bool{false, true} {
		s = newScene(t, lifecycle.ResponderStateActive)
		require.Len(t, s.respond(), 1)
		require.NoError(t, s.API.Delete(t.Context(), s.asked))
		if podGone {
			require.NoError(t, s.API.Delete(t.Context(), s.pod))
		}
		assert.Equal(t, podGone, len(s.respond()) == 1)
	}
}

func TestHeartbeatsAreSpacedAndNeverGoBack(t *testing.T) {
	start, moving := metav1.Now(), eviction.Verdict{Answer: eviction.Retry}
	status := lifecycle.ResponderStatus{StartTime: &start}
	require.True(t, report(&status, moving, metav1.NewTime(start.Add(-time.Second))))
	assert.Equal(t, start, *status.HeartbeatTime)
	assert.False(t, report(&status, moving, metav1.NewTime(start.Add(20*time.Second))))
	assert.True(t, report(&status, moving, metav1.NewTime(start.Add(heartbeat))))
}
