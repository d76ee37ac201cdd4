package harness

import (
	"context"
	"errors"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// RemoveNode cuts a node's cable and deletes its Node. It joins again when join is called or the test ends, and
// beforeAgent is called while its kubelet runs and its agent does not.
func (s *Space) RemoveNode(node *cluster.Machine, beforeAgent ...func()) (join func()) {
	s.Helper()
	// A drain would have moved the controller.
	if ControllerPods(s.T)[0].Spec.NodeName == node.Name {
		uncordon := Cordon(s.T, node)
		StopController(s.T)()
		uncordon()
	}
	ctx, key := context.Background(), client.ObjectKey{Name: node.Name}
	var object corev1.Node
	require.NoError(s, API.Get(ctx, key, &object))
	plug := s.Unplug(node)
	require.NoError(s, API.Delete(ctx, &object))
	join = sync.OnceFunc(func() {
		startAgent := Stop(s.T, node, cluster.Agent)
		assert.NoError(s, API.Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: object.Labels, Annotations: object.Annotations}, Spec: object.Spec}))
		plug()
		Restart(s.T, node, cluster.Kubelet)
		if Lab.CNI == cluster.CNIFlannel {
			Restart(s.T, node, cluster.Flannel)
		}
		for _, do := range beforeAgent {
			do()
		}
		startAgent()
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
