package attempt

import (
	"net/netip"

	"drover.dev/drover/checkpoint/state"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// EncodePart names a part to the target.
func EncodePart(part state.Part) *agentv1.Part {
	return &agentv1.Part{Kind: agentv1.Part_Kind(part.Kind), Name: part.Name}
}

// DecodePart undoes EncodePart.
func DecodePart(sent *agentv1.Part) state.Part {
	return state.Part{Kind: state.Kind(sent.GetKind()), Name: sent.GetName()}
}

// EncodeAddresses writes them as agents send them.
func EncodeAddresses(addresses []netip.Addr) (texts []string) {
	for _, address := range addresses {
		texts = append(texts, address.String())
	}
	return texts
}

// DecodeAddresses undoes EncodeAddresses.
func DecodeAddresses(texts []string) ([]netip.Addr, error) {
	addresses := make([]netip.Addr, len(texts))
	for i, text := range texts {
		if err := addresses[i].UnmarshalText([]byte(text)); err != nil {
			return nil, err
		}
	}
	return addresses, nil
}
