package connections

import (
	"crypto/ed25519"
	"fmt"

	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
)

func (k *Keeper) takeCensus(id attempt.ID, pod journal.Pod) (flows.Census, error) {
	census, err := flows.TakeCensus(pod.Network(), pod.Checkpoint().Strangers)
	if err != nil {
		return census, err
	}
	for i, f := range census.Flows {
		if f.Masked.Valid() {
			copy(census.Flows[i].Voucher[:], k.identity.Sign(statement(id, f.Masked)))
		}
	}
	return census, k.responder.MarkKubelet(census.Flows)
}

// statement is what the source node signs of a flow that leaves it under its own address. Without that, the target
// could have a third node hand it any connection of the source's.
func statement(id attempt.ID, masked network.Tuple) []byte {
	return fmt.Appendf(nil, "drover: the pod of migration %s sends %s %s %s", id.UID, masked.Protocol, masked.Src, masked.Dst)
}

func vouchedFor(source ed25519.PublicKey, id attempt.ID, f flows.Flow) bool {
	return len(source) == ed25519.PublicKeySize && ed25519.Verify(source, statement(id, f.Far), f.Voucher[:])
}
