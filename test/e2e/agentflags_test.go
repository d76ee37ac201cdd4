package e2e

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
	. "drover.dev/drover/test/harness"
)

func TestTheLabRunsOnDefaultSettings(t *testing.T) {
	for _, node := range Lab.Nodes {
		service, err := node.Services.Status(cluster.Agent)
		require.NoError(t, err)
		assert.LessOrEqual(t, len(service.Spec.Command), 1, "%s runs %q", node.Name, service.Spec.Command)
		assert.Empty(t, On(t, node, `grep -shv '^#' /etc/default/drover-agent /etc/drover/agent.yaml || :`), node.Name)
	}
	controller := ControllerPods(t)[0].Spec.Containers[0]
	assert.Equal(t, []string{"--snapshot-store=file://" + machine.SharedDir}, slices.Concat(controller.Command[1:], controller.Args))
}
