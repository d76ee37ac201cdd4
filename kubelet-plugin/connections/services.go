package connections

import (
	"context"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network"
)

// A Service that is translated in eBPF leaves no trace in conntrack. So the other end of a TCP connection to its address is
// sought at each of its endpoints.

// maxServices bounds the addresses that the API server is asked about, and maxGuesses flows times endpoints.
const maxServices, maxGuesses = 64, 100_000

// guess is a flow as it would be if it led to one endpoint.
type guess struct {
	of int
	finding
}

// guesses returns them for the findings whose peer is on no node.
func (s *surveyor) guesses(ctx context.Context, findings []finding) (all []guess) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	for i, f := range findings {
		if f.reset != v1alpha1.ResetPeerUnknown || f.Inbound || f.Far.Protocol != network.TCP {
			continue
		}
		for _, endpoint := range s.endpoints(ctx, f.Far.Dst) {
			g := guess{i, finding{Route: f.Route, node: s.nodes.owner(endpoint.Addr())}}
			if g.Far.Dst = endpoint; g.node != "" && len(all) < maxGuesses {
				all = append(all, g)
			}
		}
	}
	return all
}

// endpoints remembers its answers, so that the pause asks the API server only about an address that is new.
func (s *surveyor) endpoints(ctx context.Context, at netip.AddrPort) []netip.AddrPort {
	found, known := s.services[at]
	if !known && len(s.services) < maxServices {
		var err error
		if found, err = listEndpoints(ctx, s.api, at); err != nil {
			log.FromContext(ctx).Error(err, "Failed to find out whether a peer is a Service", "peer", at)
		}
		if s.services == nil {
			s.services = map[netip.AddrPort][]netip.AddrPort{}
		}
		s.services[at] = found
	}
	return found
}

// listEndpoints finds a Service only by its first address, the one by which the API server can select.
func listEndpoints(ctx context.Context, api client.Reader, at netip.AddrPort) (found []netip.AddrPort, err error) {
	var services corev1.ServiceList
	if err := api.List(ctx, &services, client.MatchingFields{"spec.clusterIP": at.Addr().String()}); err != nil || len(services.Items) == 0 {
		return nil, err
	}
	service := services.Items[0]
	port := slices.IndexFunc(service.Spec.Ports, func(p corev1.ServicePort) bool {
		return p.Port == int32(at.Port()) && p.Protocol == corev1.ProtocolTCP
	})
	var list discoveryv1.EndpointSliceList
	if err := api.List(ctx, &list, client.InNamespace(service.Namespace), client.MatchingLabels{discoveryv1.LabelServiceName: service.Name}); err != nil || port < 0 {
		return nil, err
	}
	for _, slice := range list.Items {
		target := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool { return ptr.Deref(p.Name, "") == service.Spec.Ports[port].Name })
		for _, endpoint := range slice.Endpoints {
			if addr, err := netip.ParseAddr(endpoint.Addresses[0]); err == nil && target >= 0 && addr.Is4() == at.Addr().Is4() {
				found = append(found, netip.AddrPortFrom(addr, uint16(ptr.Deref(slice.Ports[target].Port, 0))))
			}
		}
	}
	return found, nil
}
