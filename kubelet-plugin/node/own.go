package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

// Own returns this node's object, and its first InternalIP.
func Own(ctx context.Context, api client.Reader, name string) (*corev1.Node, netip.Addr, error) {
	var own corev1.Node
	if err := api.Get(ctx, client.ObjectKey{Name: name}, &own); err != nil {
		return nil, netip.Addr{}, err
	}
	for _, address := range own.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			ip, err := netip.ParseAddr(address.Address)
			return &own, ip, err
		}
	}
	return nil, netip.Addr{}, errors.New("the node has no InternalIP")
}

// Label says on a Node whether it has the Drover runtime. A node's own credentials allow that.
func Label(ctx context.Context, api client.Client, name string, hasRuntime bool) error {
	value := "null"
	if hasRuntime {
		value = `"true"`
	}
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%s}}}`, v1alpha1.LabelRuntime, value)
	if err := api.Patch(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}, client.RawPatch(types.MergePatchType, patch)); err != nil {
		return fmt.Errorf("label node %s: %w", name, err)
	}
	return nil
}
