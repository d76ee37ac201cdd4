package node

import (
	"context"
	"errors"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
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
