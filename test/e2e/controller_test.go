package e2e

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// withControllerFlag runs the controller with one more flag, after that of the lab's store, until the test ends.
func withControllerFlag(t *testing.T, flag string) {
	inSystem := func(args ...string) {
		output, err := Lab.Kubectl(context.Background(), append([]string{"-n", "drover-system"}, args...)...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	change := func(operation string) {
		inSystem("patch", "deployment/drover-controller", "--type=json", "-p", "["+operation+"]")
		inSystem("rollout", "status", "deployment/drover-controller")
		AwaitController(t)
	}
	const path = "/spec/template/spec/containers/0/args/1"
	change(fmt.Sprintf(`{"op": "add", "path": %q, "value": %q}`, path, flag))
	t.Cleanup(func() { change(fmt.Sprintf(`{"op": "remove", "path": %q}`, path)) })
}

func TestMovesPastTheRateWait(t *testing.T) {
	Long(t)
	for _, flag := range []string{"--node-moves-per-minute", "--moves-per-minute"} {
		t.Run(flag, func(t *testing.T) {
			withControllerFlag(t, flag+"=1")
			s := NewSpace(t)
			first, second := s.Start(SubjectPod("first")), s.Start(SubjectPod("second"))
			Await(s, s.Begin(Live(first, "")), "under way", func(m *Migration) bool { return m.Status.TargetPod != "" })

			m := Await(s, s.Begin(handoff(second)), "held up", func(m *Migration) bool { return m.Status.Reason == v1alpha1.ReasonRateLimited })

			assert.Contains(t, m.Status.Message, "("+flag+")")
			assert.Empty(t, m.Status.TargetPod)
		})
	}
}
