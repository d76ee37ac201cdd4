package cli

import (
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"drover.dev/drover/api/v1alpha1"
)

var away = apierrors.NewServiceUnavailable("restarting")

func quiet() *Progress { return &Progress{Out: io.Discard} }

func drainOf(t *testing.T, api client.Client, nodes ...string) DrainRequest {
	for _, name := range nodes {
		require.NoError(t, api.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}))
	}
	return DrainRequest{Nodes: Nodes{Names: nodes}, Spec: v1alpha1.NodeDrainSpec{Concurrency: 1}, Fallback: "auto", Wait: true}
}

// interrupting ends the context with the first object that is created.
func interrupting(t *testing.T, api client.WithWatch) (context.Context, client.WithWatch) {
	ctx, interrupt := context.WithCancel(t.Context())
	return ctx, interceptor.NewClient(api, interceptor.Funcs{Create: func(ctx context.Context, api client.WithWatch, object client.Object, _ ...client.CreateOption) error {
		interrupt()
		object.SetUID("made")
		return api.Create(ctx, object)
	}})
}

func TestNothingIsCreatedAfterAnInterrupt(t *testing.T) {
	api := cluster(t, func() {})
	require.NoError(t, api.Create(t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "second"}}))
	detached := request
	detached.Detach = true
	ctx, interrupted := interrupting(t, api)
	require.ErrorIs(t, Migrate(ctx, interrupted, Selection{Namespace: "ns"}, detached, quiet()), context.Canceled)
	require.Len(t, migrations(t, api), 1)

	ctx, interrupted = interrupting(t, api)
	require.ErrorIs(t, Drain(ctx, interrupted, drainOf(t, api, "a", "b"), quiet()), context.Canceled)
	drains, err := Drains(t.Context(), api)
	require.NoError(t, err)
	require.Empty(t, drains)

	ctx, interrupted = interrupting(t, api)
	require.ErrorContains(t, Drain(ctx, interrupted, drainOf(t, api, "c"), quiet()), "the drain goes on")
}

func TestAWaitOutlastsARestartOfTheAPIServer(t *testing.T) {
	restarted := false
	api := interceptor.NewClient(cluster(t, func() {}), interceptor.Funcs{
		Get: func(ctx context.Context, api client.WithWatch, key client.ObjectKey, object client.Object, _ ...client.GetOption) error {
			drain, isDrain := object.(*v1alpha1.NodeDrain)
			if !isDrain {
				return api.Get(ctx, key, object)
			} else if !restarted {
				restarted = true
				return away
			}
			drain.Status.Phase = v1alpha1.PhaseSucceeded
			return nil
		},
		Watch: func(context.Context, client.WithWatch, client.ObjectList, ...client.ListOption) (watch.Interface, error) {
			events := watch.NewRaceFreeFake()
			events.Error(&apierrors.NewResourceExpired("too old").ErrStatus)
			return events, nil
		},
		List: func(_ context.Context, _ client.WithWatch, list client.ObjectList, _ ...client.ListOption) error {
			list.(*v1alpha1.PodMigrationList).Items = []v1alpha1.PodMigration{{Status: status{Phase: v1alpha1.PhaseSucceeded}}}
			return nil
		},
	})
	require.NoError(t, Drain(t.Context(), api, drainOf(t, api, "a"), quiet()))
	require.NoError(t, Migrate(t.Context(), api, one("redis"), request, quiet()))
}

var suspended = status{Phase: v1alpha1.PhaseSuspended, TargetPod: "redis", Snapshot: "stored", Checkpoint: &v1alpha1.StoredCheckpoint{}}

func withMigration(t *testing.T, api client.WithWatch, spec v1alpha1.PodMigrationSpec, now status) client.WithWatch {
	spec.PodName = "redis"
	require.NoError(t, api.Create(t.Context(), &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "m"}, Spec: spec, Status: now}))
	return api
}

func TestCancelSucceedsOnlyIfThePodRunsOnAsItWas(t *testing.T) {
	resumed, failed := suspended, suspended
	resumed.Phase = v1alpha1.PhaseSucceeded
	failed.Reason, failed.Ledger.Storing.Setback = v1alpha1.ReasonRestoreFailed, &v1alpha1.Problem{}
	cancel := func(spec v1alpha1.PodMigrationSpec, now status, later ...status) error {
		return Cancel(t.Context(), withMigration(t, cluster(t, func() {}, later...), spec, now), "ns", "m", quiet())
	}
	require.NoError(t, cancel(v1alpha1.PodMigrationSpec{}, suspended, resumed))
	require.ErrorContains(t, cancel(v1alpha1.PodMigrationSpec{FromSnapshot: "stored"}, suspended, resumed), "too late")
	require.ErrorContains(t, cancel(v1alpha1.PodMigrationSpec{}, suspended, failed), "RestoreFailed")
	require.ErrorContains(t, cancel(v1alpha1.PodMigrationSpec{}, failed), "kubectl drover resume -n ns redis")
}

func TestResumeSaysWhyItEnds(t *testing.T) {
	api := withMigration(t, cluster(t, func() {}), v1alpha1.PodMigrationSpec{}, suspended)
	resume := func(api client.WithWatch, name string) error {
		return StoredPod{API: api, Namespace: "ns", Name: name, Timeout: 50 * time.Millisecond, Progress: quiet()}.Resume(t.Context())
	}
	require.ErrorContains(t, resume(api, "redis"), "--timeout 50ms has passed")
	require.ErrorAs(t, resume(api, "typo"), &BadInput{})
	require.ErrorIs(t, resume(interceptor.NewClient(api, interceptor.Funcs{
		List: func(context.Context, client.WithWatch, client.ObjectList, ...client.ListOption) error { return away },
	}), "redis"), away)
}
