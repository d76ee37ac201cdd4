package migration

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/snapshot"
)

// waiting is the eviction of a pod whose budget another migration occupies.
type waiting struct {
	*Reconciler
	request    reconcile.Request
	pod        *corev1.Pod
	own, ahead *v1alpha1.PodMigration
}

func newWaiting(t *testing.T) waiting {
	w := waiting{
		pod: &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "web", UID: "web", Annotations: map[string]string{v1alpha1.AnnotationEvictsInBackground: ""}},
			Spec:       corev1.PodSpec{NodeName: "a"}, Status: corev1.PodStatus{Phase: corev1.PodRunning},
		},
		own: &v1alpha1.PodMigration{
			ObjectMeta: metav1.ObjectMeta{Name: "own", UID: "own", Annotations: map[string]string{v1alpha1.AnnotationEvictedUID: "web"}},
			Spec:       v1alpha1.PodMigrationSpec{PodName: "web"},
			Status: v1alpha1.PodMigrationStatus{
				Phase: v1alpha1.PhaseQueued, Strategy: v1alpha1.StrategyHandoff, SourceNode: "a", SourcePodUID: "web",
				StartTime: new(metav1.Now()), Deadline: new(metav1.NewTime(time.Now().Add(time.Hour))),
			},
		},
		ahead: &v1alpha1.PodMigration{
			ObjectMeta: metav1.ObjectMeta{Name: "ahead", UID: "ahead"},
			Status:     v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseHandingOff, Ledger: v1alpha1.Ledger{Budgets: []string{"all"}}},
		},
	}
	budget := &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "all"}, Spec: policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{}},
		Status: policyv1.PodDisruptionBudgetStatus{DisruptionsAllowed: 1},
	}
	scheme := runtime.NewScheme()
	require.NoError(t, errors.Join(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)))
	api := fake.NewClientBuilder().WithScheme(scheme).WithStatusSubresource(w.own).
		WithObjects(w.pod, w.own, w.ahead, budget, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a"}}).Build()
	w.Reconciler = NewReconciler(api, api, &events.FakeRecorder{}, func(reconcile.Request, ...string) {}, nil, &snapshot.Keeper{API: api}, Limits{})
	w.request.Name = w.own.Name
	w.Usher()
	return w
}

func (w waiting) reconcile(t *testing.T) reconcile.Result {
	result, err := w.Reconcile(t.Context(), w.request)
	require.NoError(t, errors.Join(err, w.api.Get(t.Context(), w.request.NamespacedName, w.own), w.api.Get(t.Context(), client.ObjectKeyFromObject(w.pod), w.pod)))
	return result
}

func TestAQueuedMigrationAsksNothingUntilItsTurn(t *testing.T) {
	w := newWaiting(t)
	w.reconcile(t)
	assert.Zero(t, w.reconcile(t))
	require.Equal(t, v1alpha1.ReasonBudgetBusy, w.own.Status.Reason)

	api := w.api
	w.api = nil
	var woken []reconcile.Request
	wake := func(request reconcile.Request) { woken = append(woken, request) }
	require.NoError(t, w.usher(t.Context(), wake))
	assert.Empty(t, woken)
	require.NoError(t, api.Delete(t.Context(), w.ahead))
	require.NoError(t, w.usher(t.Context(), wake))
	assert.Equal(t, []reconcile.Request{w.request}, woken)
}

func TestThePodShowsItsEvictionUntilTheMoveHasFailed(t *testing.T) {
	w := newWaiting(t)
	w.reconcile(t)
	assert.Equal(t, w.own.Name, w.pod.Annotations[v1alpha1.AnnotationEvictionInProgress])

	w.own.Status.Phase = v1alpha1.PhaseFailed
	require.NoError(t, w.api.Status().Update(t.Context(), w.own))
	w.reconcile(t)
	assert.NotContains(t, w.pod.Annotations, v1alpha1.AnnotationEvictionInProgress)
}
