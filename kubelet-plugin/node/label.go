package node

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// Label says on a Node whether it has the Drover runtime. A node's own credentials allow that.
func Label(ctx context.Context, api client.Client, name string, hasRuntime bool) error {
	var value *string
	if hasRuntime {
		value = new("true")
	}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"labels": map[string]*string{v1alpha1.LabelRuntime: value}}})
	if err != nil {
		return err
	}
	if err := api.Patch(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}, client.RawPatch(types.MergePatchType, patch)); err != nil {
		return fmt.Errorf("label node %s: %w", name, err)
	}
	return nil
}
