package nodesetup

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
)

func clusterWith(data map[string]string) client.Client {
	return fake.NewClientBuilder().WithObjects(
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: turnKey.Namespace, Name: turnKey.Name}, Data: data},
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "worker"}},
		&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "server", Labels: map[string]string{"node-role.kubernetes.io/etcd": "true"}}},
	).Build()
}

func TestANodeWaitsUntilTheOtherEndsItsTurn(t *testing.T) {
	for first, c := range map[string]struct{ second, told string }{
		"worker": {"server", "it is the turn of node worker, until "},
		"server": {"worker", "it is the turn of node server; if that is gone for good"},
	} {
		api := clusterWith(nil)
		holder := turn{api: api, node: first}
		held, err := holder.await(t.Context())
		require.NoError(t, err)
		require.True(t, held)
		require.NoError(t, turn{api: api, node: c.second}.end(t.Context(), false), "which must not end another's")

		var told string
		held, err = turn{api, c.second, func(format string, args ...any) {
			told = fmt.Sprintf(format, args...)
			assert.NoError(t, holder.end(t.Context(), true))
		}}.await(t.Context())
		require.NoError(t, err)
		assert.True(t, held)
		assert.Contains(t, told, c.told)
	}
}

func TestATurnThatRanOutOrIsTheNodesOwnIsTaken(t *testing.T) {
	for _, data := range []map[string]string{
		{holderKey: "gone", expiryKey: time.Now().Add(-time.Second).Format(time.RFC3339)},
		{holderKey: "server"},
	} {
		assert.NoError(t, turn{api: clusterWith(data), node: "server"}.take(t.Context()), data)
	}
}

func TestOnlyAClusterThatNeverHadTurnsIsNotWaitedFor(t *testing.T) {
	held, err := turn{api: fake.NewClientBuilder().Build(), node: "worker"}.await(t.Context())
	require.NoError(t, err)
	assert.False(t, held)

	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	api := clusterWith(map[string]string{holderKey: "server"})
	_, err = turn{api, "worker", func(string, ...any) {
		if api.Delete(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: turnKey.Namespace, Name: turnKey.Name}}) != nil {
			giveUp()
		}
	}}.await(ctx)
	assert.ErrorIs(t, err, context.Canceled)
}
