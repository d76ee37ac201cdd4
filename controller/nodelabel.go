package controller

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// nodeLabeler keeps LabelNode on every Node, so that the scheduler knows it
// well before a replacement's affinity names it.
type nodeLabeler struct{ api client.Client }

func (l nodeLabeler) Reconcile(ctx context.Context, node *corev1.Node) (reconcile.Result, error) {
	value := replacement.NodeLabel(node.Name)
	if node.Labels[v1alpha1.LabelNode] == value {
		return reconcile.Result{}, nil
	}
	labelled := node.DeepCopy()
	metav1.SetMetaDataLabel(&labelled.ObjectMeta, v1alpha1.LabelNode, value)
	return reconcile.Result{}, client.IgnoreNotFound(l.api.Patch(ctx, labelled, client.MergeFrom(node)))
}
