package harness

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func ControllerPods(t *testing.T) []corev1.Pod {
	var pods corev1.PodList
	require.NoError(t, API.List(context.Background(), &pods, client.InNamespace("drover-system"), client.MatchingLabels{"app.kubernetes.io/name": "drover-controller"}))
	return pods.Items
}

// ControllerDies kills the controller, and keeps it down until lift is called or the test ends.
func ControllerDies(t *testing.T) (lift func()) {
	pods := ControllerPods(t)
	require.Len(t, pods, 1)
	node, err := Lab.Node(pods[0].Spec.NodeName)
	require.NoError(t, err)
	SignalProgram(t, node, pods[0].UID, "KILL")
	return scaleControllerDown(t)
}

func scaleControllerDown(t *testing.T) (lift func()) {
	scale := func(replicas string) error {
		return Lab.Kubectl(context.Background(), "-n", "drover-system", "scale", "deployment/drover-controller", "--replicas="+replicas).Run()
	}
	require.NoError(t, scale("0"))
	lift = sync.OnceFunc(func() { assert.NoError(t, scale("1")) })
	t.Cleanup(lift)
	return lift
}

// StopController returns when no controller runs. start returns when one is ready.
func StopController(t *testing.T) (start func()) {
	lift := scaleControllerDown(t)
	Eventually(t, func() error { return Expect(len(ControllerPods(t)) == 0, "the controller still runs") })
	start = func() {
		lift()
		AwaitController(t)
	}
	t.Cleanup(start)
	return start
}

func AwaitController(t *testing.T) {
	Eventually(t, func() error {
		pods := ControllerPods(t)
		return Expect(len(pods) == 1 && Ready(&pods[0]), "the controller is not ready")
	})
}
