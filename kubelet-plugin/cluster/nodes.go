package cluster

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// MigrationNodes lists the cached ones, which must not be changed. They say only how to reach each agent, and which addresses it has.
func (c *Cluster) MigrationNodes(ctx context.Context) ([]v1alpha1.MigrationNode, error) {
	if !c.nodes.WaitForCacheSync(ctx) {
		return nil, context.Cause(ctx)
	}
	var list v1alpha1.MigrationNodeList
	err := c.nodes.List(ctx, &list, client.UnsafeDisableDeepCopy)
	return list.Items, err
}

func slimNode(object any) (any, error) {
	if node, ok := object.(*v1alpha1.MigrationNode); ok {
		node.ObjectMeta = metav1.ObjectMeta{Name: node.Name, ResourceVersion: node.ResourceVersion}
		node.Status = v1alpha1.MigrationNodeStatus{Address: node.Status.Address, PublicKey: node.Status.PublicKey, Networks: node.Status.Networks, HostLocalNetwork: node.Status.HostLocalNetwork}
	}
	return object, nil
}
