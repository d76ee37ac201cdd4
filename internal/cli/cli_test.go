package cli

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"drover.dev/drover/api/v1alpha1"
)

type status = v1alpha1.PodMigrationStatus

var request = Request{Strategy: "auto", Timeout: time.Minute}

// cluster has one pod, and takes each migration through the statuses once it is watched.
func cluster(t *testing.T, watched func(), statuses ...status) client.WithWatch {
	scheme := runtime.NewScheme()
	require.NoError(t, clientscheme.AddToScheme(scheme))
	require.NoError(t, v1alpha1.AddToScheme(scheme))
	return fake.NewClientBuilder().WithScheme(scheme).WithObjects(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "redis"}}).
		WithInterceptorFuncs(interceptor.Funcs{Watch: func(context.Context, client.WithWatch, client.ObjectList, ...client.ListOption) (watch.Interface, error) {
			events := watch.NewRaceFreeFake()
			for _, next := range statuses {
				events.Modify(&v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{ResourceVersion: "2"}, Status: next})
			}
			watched()
			return events, nil
		}}).Build()
}

func one(pod string) Selection { return Selection{Namespace: "ns", Names: []string{pod}} }

func migrations(t *testing.T, api client.Client) []v1alpha1.PodMigration {
	var list v1alpha1.PodMigrationList
	require.NoError(t, api.List(t.Context(), &list))
	return list.Items
}

func TestMigrateEndsWithThePodTheNodeAndThePause(t *testing.T) {
	copying := status{Phase: v1alpha1.PhaseCopying, TargetNode: "node2", Source: &v1alpha1.SourceReport{SentBytes: 1 << 20, MemoryBytes: 2 << 20}}
	done := status{Phase: v1alpha1.PhaseSucceeded, Strategy: v1alpha1.StrategyLive, TargetPod: "redis-x", TargetNode: "node2", FrozenMilliseconds: 140}
	for _, width := range []int{0, 80} {
		var out strings.Builder
		require.NoError(t, Migrate(t.Context(), cluster(t, func() {}, copying, copying, done), one("pod/redis"), request, &Progress{Out: &out, Width: width}))
		require.Equal(t, 1, strings.Count(out.String(), "1.0 MiB sent to node2"))
		require.Equal(t, width > 0, strings.Contains(out.String(), "\r"))
		require.True(t, strings.HasSuffix(out.String(), "\nredis moved live to pod redis-x on node2, paused for 140 ms\n"), out.String())
	}
}

func TestMigrateFails(t *testing.T) {
	api := cluster(t, func() {}, status{Phase: v1alpha1.PhaseFailed, Reason: v1alpha1.ReasonHandoffRefused, Message: "No\x1b[2J"})
	progress := &Progress{Out: &strings.Builder{}}
	require.ErrorContains(t, Migrate(t.Context(), api, one("redis"), Request{Strategy: "fast", Timeout: time.Second}, progress), "--strategy")
	require.ErrorContains(t, Migrate(t.Context(), api, one("redis"), Request{Strategy: "Live"}, progress), "--timeout")
	require.ErrorContains(t, Migrate(t.Context(), api, one("a b"), request, progress), "not a valid pod name")
	require.Empty(t, migrations(t, api))
	require.EqualError(t, Migrate(t.Context(), api, one("redis"), request, progress), "HandoffRefused: No [2J")
}

func TestCheckPrintsEveryProblemAndItsFix(t *testing.T) {
	problems := []v1alpha1.Problem{{Reason: v1alpha1.ReasonHostPort, Message: "Port 80"}, {Reason: v1alpha1.ReasonTerminal, Message: "A tty"}}
	api := cluster(t, func() {}, status{Phase: v1alpha1.PhaseSucceeded, Strategy: v1alpha1.StrategyHandoff, Reason: v1alpha1.ReasonHostPort, Problems: problems})
	report, err := Check(t.Context(), api, Selection{All: true}, request, false)
	require.NoError(t, err)
	require.Empty(t, migrations(t, api))
	var out strings.Builder
	require.NoError(t, report.WriteText(&out))
	require.Regexp(t, `ns +redis +- +Handoff +- +HostPort +-\n`, out.String())
	require.Contains(t, out.String(), "Terminal: A tty\n    Fix: Remove tty: true")
}

func TestCheckCleansUpWhenInterrupted(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	api := cluster(t, interrupt)
	_, err := Check(ctx, api, one("redis"), request, false)
	require.ErrorIs(t, err, context.Canceled)
	require.Empty(t, migrations(t, api))
}
