package harness

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/supervisor"
)

// WithAgentFlags runs the node's agent with more flags until the test ends.
func WithAgentFlags(t *testing.T, node *cluster.Machine, flags ...string) {
	t.Helper()
	run := func(service supervisor.Spec) {
		ctx, published := context.Background(), &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}
		require.NoError(t, errors.Join(node.Services.Stop(cluster.Agent), API.Delete(ctx, published), node.Services.Apply(service)))
		Eventually(t, func() error {
			err := API.Get(ctx, client.ObjectKeyFromObject(published), published)
			return errors.Join(err, Expect(meta.IsStatusConditionTrue(published.Status.Conditions, v1alpha1.ConditionReady), "%s is not ready", node.Name))
		})
	}
	usual, err := node.Services.Status(cluster.Agent)
	require.NoError(t, err)
	changed := usual.Spec
	if len(changed.Command) == 0 {
		// A virtual machine's is in the package's unit.
		changed.Command = []string{"/opt/drover/bin/drover-agent"}
	}
	changed.Command = slices.Concat(changed.Command, flags)
	t.Cleanup(func() { run(usual.Spec) })
	run(changed)
}

// WithPlacesForAll lets a test hold many moves at once.
func WithPlacesForAll(t *testing.T) {
	t.Helper()
	for _, node := range Lab.Nodes {
		WithAgentFlags(t, node, "--max-outgoing=16", "--max-incoming=16")
	}
}
