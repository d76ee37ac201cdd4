package e2e

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// allocateRanges runs Kubernetes' own allocator of pod ranges, which offers the lowest free one first.
func allocateRanges(t *testing.T) (stop func()) {
	families := Lab.Families()
	ctx, cancel := context.WithCancel(t.Context())
	allocator := Lab.ControlPlane.Command(ctx, cluster.ControllerManager, "--leader-elect=false", "--secure-port=0",
		"--kubeconfig=/etc/kubernetes/controller-manager.conf", "--use-service-account-credentials", "--controllers=node-ipam-controller",
		"--allocate-node-cidrs", fmt.Sprintf("--cluster-cidr=%s,%s", families[0].Pods, families[1].Pods))
	require.NoError(t, allocator.Start())
	stop = sync.OnceFunc(func() { cancel(); _ = allocator.Wait() })
	t.Cleanup(stop)
	return stop
}

func TestANewNodeGetsNoRangeWithAKeptAddress(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(knowingItsAddress(SubjectPod("subject")))
	require.Equal(t, Node1.Name, pod.Spec.NodeName)
	s.Move(pod, Node2.Name)
	s.RemoveNode(Node1)
	defer StopController(t)()
	defer allocateRanges(t)()

	var given []string
	for _, name := range []string{"newcomer-a", "newcomer-b"} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		require.NoError(t, API.Create(t.Context(), node))
		t.Cleanup(func() { assert.NoError(t, API.Delete(context.Background(), node)) })
		Eventually(t, func() error {
			require.NoError(t, API.Get(t.Context(), client.ObjectKeyFromObject(node), node))
			return Expect(node.Spec.PodCIDR != "", "%s has no range", name)
		})
		given = append(given, node.Spec.PodCIDR)
	}

	assert.Equal(t, []string{"10.79.0.0/24", "10.79.4.0/24"}, given, "the first node had 10.79.1.0/24")
}

func TestReservationsOutlastTheLossOfTheLeases(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	pod := s.Start(knowingItsAddress(SubjectPod("subject")))
	known := addrsOf(pod)
	s.Move(pod, Node2.Name)
	s.AwaitPods(1)
	startAgent := Stop(t, Node1, cluster.Agent)
	lose := func() {
		On(t, Node1, `rm "$1$2" "$1$3"`, leaseFolder, known[0].String(), known[1].String())
		offerNext(t, Node1, known)
	}

	t.Log("as at a boot, systemd runs Drover before containerd")
	lose()
	On(t, Node1, `$(sed -n 's/^ExecStartPre=-//p' /etc/systemd/system/containerd.service.d/drover.conf)`)
	assert.NotSubset(t, addrsOf(s.Start(heedlessPod("first"))), known[:1])

	t.Log("a pod that gets the address all the same loses it")
	lose()
	require.Equal(t, known, addrsOf(s.Start(heedlessPod("second"))))
	startAgent()
	Eventually(t, func() error {
		return Expect(s.Pod("second").Status.PodIP != known[0].String(), "the stranger still has the address")
	})
}
