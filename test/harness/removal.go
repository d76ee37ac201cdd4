package harness

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

const cniConfig = "/etc/cni/net.d/10-lab.conflist"

// RemoveNode cuts a node's cable and deletes its Node. It joins again when join is called or the test ends, as on a
// cloud that gives it the same ranges: its CNI is configured once it has those. beforeAgent is called while its kubelet
// runs and its agent does not.
func (s *Space) RemoveNode(node *cluster.Machine, beforeAgent ...func()) (join func()) {
	s.Helper()
	KeepControllerOff(s.T, node) // A drain would have moved it.
	ctx, key := context.Background(), client.ObjectKey{Name: node.Name}
	var object corev1.Node
	require.NoError(s, API.Get(ctx, key, &object))
	plug := s.Unplug(node)
	require.NoError(s, API.Delete(ctx, &object))
	join = sync.OnceFunc(func() {
		startAgent := Stop(s.T, node, cluster.Agent)
		On(s.T, node, `mv "$1" "$1".away`, cniConfig)
		assert.NoError(s, API.Create(ctx, &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: object.Labels, Annotations: object.Annotations},
			// A kubelet registers its Node with these. Until it sees them there, it rejects every pod for lack of room.
			Status: corev1.NodeStatus{Capacity: object.Status.Capacity, Allocatable: object.Status.Allocatable},
		}))
		plug()
		Restart(s.T, node, cluster.Kubelet)
		for _, do := range beforeAgent {
			do()
		}
		startAgent()
		Connect(s.T, node)
		On(s.T, node, `mv "$1".away "$1"`, cniConfig)
		Eventually(s.T, func() error {
			var joined corev1.Node
			var agent v1alpha1.MigrationNode
			if err := errors.Join(API.Get(ctx, key, &joined), API.Get(ctx, key, &agent)); err != nil {
				return err
			}
			published := len(agent.OwnerReferences) > 0 && agent.OwnerReferences[0].UID == joined.UID && meta.IsStatusConditionTrue(agent.Status.Conditions, "Ready")
			return Expect(published && len(joined.Status.Conditions) > 0 && len(joined.Spec.Taints) == 0, "%s has not joined", node.Name)
		})
		AwaitController(s.T)
	})
	s.Cleanup(join)
	return join
}

// Connect gives a Node that has just registered its ranges, as soon as it may have them, and tells flannel of it.
func Connect(t *testing.T, node *cluster.Machine) {
	t.Helper()
	Eventually(t, func() error { return GiveRanges(node) })
	if Lab.CNI == cluster.CNIFlannel {
		Restart(t, node, cluster.Flannel)
	}
}

// GiveRanges gives a Node the pod ranges of its machine.
func GiveRanges(node *cluster.Machine) error {
	ranges, err := json.Marshal(node.PodCIDRs)
	patch := fmt.Appendf(nil, `{"spec":{"podCIDR":%q,"podCIDRs":%s}}`, node.PodCIDRs[0], ranges)
	return errors.Join(err, API.Patch(context.Background(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}, client.RawPatch(types.MergePatchType, patch)))
}
