package attempt

import (
	"net/netip"

	"drover.dev/drover/checkpoint"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

var partKinds = map[checkpoint.PartKind]agentv1.Part_Kind{
	checkpoint.PartMemory: agentv1.Part_KIND_MEMORY,
	checkpoint.PartImages: agentv1.Part_KIND_IMAGES,
	checkpoint.PartFiles:  agentv1.Part_KIND_FILES,
}

// EncodePart names a part to the target.
func EncodePart(part checkpoint.Part) *agentv1.Part {
	return &agentv1.Part{Kind: partKinds[part.Kind], Name: part.Name}
}

// DecodePart undoes EncodePart.
func DecodePart(sent *agentv1.Part) checkpoint.Part {
	part := checkpoint.Part{Name: sent.GetName()}
	for kind, wire := range partKinds {
		if wire == sent.GetKind() {
			part.Kind = kind
		}
	}
	return part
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
