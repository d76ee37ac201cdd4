package controller

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// nodeMarker keeps LabelNode on every Node, so that the scheduler knows it well before a replacement's
// affinity names it. It also removes TaintNotReady, which a node's own credentials may not.
type nodeMarker struct{ api, cache client.Client }

func (m nodeMarker) Reconcile(ctx context.Context, node *corev1.Node) (reconcile.Result, error) {
	var agent v1alpha1.MigrationNode
	if err := m.cache.Get(ctx, client.ObjectKeyFromObject(node), &agent); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	marked := node.DeepCopy()
	metav1.SetMetaDataLabel(&marked.ObjectMeta, v1alpha1.LabelNode, replacement.NodeLabel(node.Name))
	// An earlier Node may have had the same name.
	if agent.Status.Prepared && slices.ContainsFunc(agent.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID == node.UID }) {
		marked.Spec.Taints = slices.DeleteFunc(marked.Spec.Taints, v1alpha1.IsNotReadyTaint)
	}
	if equality.Semantic.DeepEqual(marked, node) {
		return reconcile.Result{}, nil
	}
	return reconcile.Result{}, client.IgnoreNotFound(m.api.Patch(ctx, marked, client.MergeFromWithOptions(node, client.MergeFromWithOptimisticLock{})))
}
