package test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

func controllerPods(t *testing.T) []corev1.Pod {
	var pods corev1.PodList
	require.NoError(t, api.List(context.Background(), &pods, client.InNamespace("drover-system"), client.MatchingLabels{"app.kubernetes.io/name": "drover-controller"}))
	return pods.Items
}

// controllerDies kills the controller, and keeps it down until lift is called or the test ends.
func controllerDies(t *testing.T) (lift func()) {
	pods := controllerPods(t)
	require.Len(t, pods, 1)
	node, err := lab.Node(pods[0].Spec.NodeName)
	require.NoError(t, err)
	signalProgram(t, node, pods[0].UID, "KILL")
	return scaleControllerDown(t)
}

func scaleControllerDown(t *testing.T) (lift func()) {
	scale := func(replicas string) error {
		return lab.Kubectl(context.Background(), "-n", "drover-system", "scale", "deployment/drover-controller", "--replicas="+replicas).Run()
	}
	require.NoError(t, scale("0"))
	lift = sync.OnceFunc(func() { assert.NoError(t, scale("1")) })
	t.Cleanup(lift)
	return lift
}

// stopController returns when no controller runs. start returns when one is ready.
func stopController(t *testing.T) (start func()) {
	lift := scaleControllerDown(t)
	eventually(t, func() error { return expect(len(controllerPods(t)) == 0, "the controller still runs") })
	start = func() {
		lift()
		awaitController(t)
	}
	t.Cleanup(start)
	return start
}

// withControllerFlag runs the controller with one more flag until the test ends.
func withControllerFlag(t *testing.T, flag string) {
	inSystem := func(args ...string) {
		output, err := lab.Kubectl(context.Background(), append([]string{"-n", "drover-system"}, args...)...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	change := func(operation string) {
		inSystem("patch", "deployment/drover-controller", "--type=json", "-p", "["+operation+"]")
		inSystem("rollout", "status", "deployment/drover-controller")
		awaitController(t)
	}
	const path = "/spec/template/spec/containers/0/command/1"
	change(fmt.Sprintf(`{"op": "add", "path": %q, "value": %q}`, path, flag))
	t.Cleanup(func() { change(fmt.Sprintf(`{"op": "remove", "path": %q}`, path)) })
}

func TestMovesPastTheRateWait(t *testing.T) {
	long(t)
	for _, flag := range []string{"--node-moves-per-minute", "--moves-per-minute"} {
		t.Run(flag, func(t *testing.T) {
			withControllerFlag(t, flag+"=1")
			s := newSpace(t)
			first, second := s.start(subjectPod("first")), s.start(subjectPod("second"))
			await(s, s.begin(live(first, "")), "under way", func(m *migration) bool { return m.Status.TargetPod != "" })

			m := await(s, s.begin(handoff(second)), "held up", func(m *migration) bool { return m.Status.Reason == v1alpha1.ReasonRateLimited })

			assert.Contains(t, m.Status.Message, "("+flag+")")
			assert.Empty(t, m.Status.TargetPod)
		})
	}
}

func awaitController(t *testing.T) {
	eventually(t, func() error {
		pods := controllerPods(t)
		return expect(len(pods) == 1 && ready(&pods[0]), "the controller is not ready")
	})
}
