package connections

import (
	"errors"
	"math"
	"net/netip"

	"k8s.io/apimachinery/pkg/types"

	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

var errMalformed = errors.New("a message about connections is malformed")

func encodeAttempt(a attempt.ID) *connectionsv1.Attempt {
	return &connectionsv1.Attempt{Namespace: a.Name.Namespace, Name: a.Name.Name, Uid: string(a.UID), Number: a.Number}
}

func decodeAttempt(a *connectionsv1.Attempt) attempt.ID {
	return attempt.ID{Name: types.NamespacedName{Namespace: a.GetNamespace(), Name: a.GetName()}, UID: types.UID(a.GetUid()), Number: a.GetNumber()}
}

func encodeTuple(t network.Tuple) *connectionsv1.Tuple {
	if !t.Valid() {
		return nil
	}
	return &connectionsv1.Tuple{
		Udp: t.Protocol == network.UDP, SourceAddress: t.Src.Addr().AsSlice(), SourcePort: uint32(t.Src.Port()),
		DestinationAddress: t.Dst.Addr().AsSlice(), DestinationPort: uint32(t.Dst.Port()),
	}
}

// decodeTuple returns zero for what is no tuple.
func decodeTuple(t *connectionsv1.Tuple) network.Tuple {
	src, _ := netip.AddrFromSlice(t.GetSourceAddress())
	dst, _ := netip.AddrFromSlice(t.GetDestinationAddress())
	tuple := network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(src, uint16(t.GetSourcePort())), Dst: netip.AddrPortFrom(dst, uint16(t.GetDestinationPort()))}
	if t.GetUdp() {
		tuple.Protocol = network.UDP
	}
	if !tuple.Valid() || max(t.GetSourcePort(), t.GetDestinationPort()) > math.MaxUint16 {
		return network.Tuple{}
	}
	return tuple
}

// alike reports whether both are tuples, of one protocol and family.
func alike(a, b network.Tuple) bool {
	return a.Valid() && b.Valid() && a.Protocol == b.Protocol && a.Src.Addr().Is4() == b.Src.Addr().Is4()
}

func encodeFlow(f flows.Flow) *connectionsv1.Flow { return encodeRoute(flows.Route{Flow: f}) }

func encodeRoute(r flows.Route) *connectionsv1.Flow {
	flow := &connectionsv1.Flow{
		Kind: connectionsv1.Flow_Kind(r.Kind), Inbound: r.Inbound, Hidden: r.Hidden, Admitted: r.Admitted, Kubelet: r.Kubelet, Mark: r.Mark,
		Socket: encodeTuple(r.Socket), Wire: encodeTuple(r.Wire), Far: encodeTuple(r.Far), Next: encodeTuple(r.Next), Strange: r.Strange,
	}
	if r.Masked.Valid() {
		flow.Masked, flow.Voucher = encodeTuple(r.Masked), r.Voucher[:]
	}
	return flow
}

func decodeRoutes(listed []*connectionsv1.Flow) ([]flows.Route, error) {
	routes := make([]flows.Route, len(listed))
	for i, f := range listed {
		r := flows.Route{Next: decodeTuple(f.GetNext()), Flow: flows.Flow{
			Kind: flows.FlowKind(f.GetKind()), Inbound: f.GetInbound(), Hidden: f.GetHidden(), Admitted: f.GetAdmitted(), Kubelet: f.GetKubelet(), Mark: f.GetMark(),
			Socket: decodeTuple(f.GetSocket()), Wire: decodeTuple(f.GetWire()), Far: decodeTuple(f.GetFar()), Strange: f.GetStrange(),
		}}
		if masked := decodeTuple(f.GetMasked()); alike(masked, r.Far) {
			r.Masked = masked
			copy(r.Voucher[:], f.GetVoucher())
		}
		if !alike(r.Socket, r.Wire) || !alike(r.Wire, r.Far) || f.GetNext() != nil && !alike(r.Far, r.Next) || r.Kind < 0 || r.Kind > flows.Opening {
			return nil, errMalformed
		}
		routes[i] = r
	}
	return routes, nil
}

func flowOf(r flows.Route) flows.Flow { return r.Flow }

func decodeFlows(listed []*connectionsv1.Flow) ([]flows.Flow, error) {
	routes, err := decodeRoutes(listed)
	return kernel.Collect(routes, flowOf), err
}

func encodeLoop(l flows.Loop) *connectionsv1.Loop {
	return &connectionsv1.Loop{Client: encodeTuple(l.Client), Server: encodeTuple(l.Server)}
}

func decodeLoops(encoded []*connectionsv1.Loop) ([]flows.Loop, error) {
	loops := make([]flows.Loop, len(encoded))
	for i, l := range encoded {
		loops[i] = flows.Loop{Client: decodeTuple(l.GetClient()), Server: decodeTuple(l.GetServer())}
		if !alike(loops[i].Client, loops[i].Server) {
			return nil, errMalformed
		}
	}
	return loops, nil
}
