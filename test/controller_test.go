package test

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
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

func awaitController(t *testing.T) {
	eventually(t, func() error {
		pods := controllerPods(t)
		return expect(len(pods) == 1 && ready(&pods[0]), "the controller is not ready")
	})
}
