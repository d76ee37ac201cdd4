package v1alpha1

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// ConnectionPolicy says what a live move does with the pod's connections.
// +kubebuilder:validation:Enum=Keep;Reset
type ConnectionPolicy string

const (
	// ConnectionsKeep carries every connection that can be carried, and resets the others.
	ConnectionsKeep ConnectionPolicy = "Keep"
	// ConnectionsReset resets all that leave the pod, and touches no other pod.
	ConnectionsReset ConnectionPolicy = "Reset"
)

// ResetReason is why connections were not kept.
type ResetReason string

// The reset reasons. Explain describes each.
const (
	ResetRequested       ResetReason = "Requested"
	ResetPeerUnknown     ResetReason = "PeerUnknown"
	ResetPeerUnreachable ResetReason = "PeerAgentUnreachable"
	ResetPeerNotFound    ResetReason = "PeerNotFound"
	ResetPeerMoving      ResetReason = "PeerMoving"
	ResetPathBlocked     ResetReason = "PathBlocked"
	ResetNotAccepted     ResetReason = "NotAccepted"
	ResetHeldOutside     ResetReason = "HeldOutsideThePod"
	ResetFurtherLink     ResetReason = "FurtherLink"
)

// Explain returns the reason in words.
func (r ResetReason) Explain() string {
	return map[ResetReason]string{
		ResetRequested:       "spec.connections is Reset, or the pod was stored",
		ResetPeerUnknown:     "the peer knows the pod by its address, and is on no node that has an agent",
		ResetPeerUnreachable: "the agent on the peer's node did not answer",
		ResetPeerNotFound:    "the peer's node has neither a socket nor a translation for the connection",
		ResetPeerMoving:      "the peer was in the pause of a move of its own",
		ResetPathBlocked:     "the network drops packets of a connection whose handshake it has not seen",
		ResetNotAccepted:     "the program had not accepted the connection yet",
		ResetFurtherLink:     "the connection leaves the pod by another link than its first",
		ResetHeldOutside:     "a process outside the pod, such as a mesh's node proxy, has a socket of the connection",
	}[r]
}

// MaxResetPeers is how many peers a ConnectionReset names.
const MaxResetPeers = 8

// ConnectionReport says what became of the pod's connections, or in a dry run what
// would. Those between loopback addresses are always kept, and not counted.
type ConnectionReport struct {
	// Kept counts the TCP connections and UDP flows that were carried.
	Kept int32 `json:"kept"`
	// Relayed counts those of Kept whose peer is outside the cluster. They last
	// for as long as the node that translates them does.
	// +optional
	Relayed int32 `json:"relayed,omitempty"`
	// RelayNodes are the nodes that translate the relayed ones.
	// +listType=atomic
	// +optional
	RelayNodes []string `json:"relayNodes,omitempty"`
	// UDPKept counts the UDP flows among Kept, and UDPLost those whose peers are now
	// spoken to from another address or port, or not reached.
	// +optional
	UDPKept int32 `json:"udpKept,omitempty"`
	// +optional
	UDPLost int32 `json:"udpLost,omitempty"`
	// Reset counts the TCP connections that were reset.
	Reset int32 `json:"reset"`
	// Resets says which, and why.
	// +listType=atomic
	// +optional
	Resets []ConnectionReset `json:"resets,omitempty"`
}

// ConnectionReset is the connections that were reset for one reason.
type ConnectionReset struct {
	Reason  ResetReason `json:"reason"`
	Message string      `json:"message"`
	Count   int32       `json:"count"`
	// Peers are the addresses and ports of the first few.
	// +kubebuilder:validation:MaxItems=8
	// +listType=atomic
	// +optional
	Peers []string `json:"peers,omitempty"`
}

// Summary is a sentence for people, or empty if there is nothing to say.
func (r *ConnectionReport) Summary() string {
	if r == nil || r.Kept+r.Reset+r.UDPLost == 0 {
		return ""
	}
	text := fmt.Sprintf("Connections: %d kept", r.Kept)
	if r.Relayed > 0 {
		text += fmt.Sprintf(" (%d only while %s is up)", r.Relayed, strings.Join(r.RelayNodes, " or "))
	}
	for _, reset := range r.Resets {
		text += fmt.Sprintf("; %d reset because %s", reset.Count, reset.Message)
	}
	if r.UDPKept+r.UDPLost > 0 {
		text += fmt.Sprintf(". UDP flows: %d of those kept, %d lost", r.UDPKept, r.UDPLost)
	}
	return text + "."
}

// Then returns the report on two moves in a row. Either may be nil.
func (r *ConnectionReport) Then(second *ConnectionReport) *ConnectionReport {
	if r == nil || second == nil {
		return cmp.Or(second, r)
	}
	both, first := second.DeepCopy(), r.DeepCopy()
	both.Reset, both.UDPLost = first.Reset+second.Reset, first.UDPLost+second.UDPLost
	if both.Relayed < min(first.Relayed, both.Kept) {
		both.Relayed, both.RelayNodes = min(first.Relayed, both.Kept), first.RelayNodes
	}
	for _, reset := range first.Resets {
		if i := slices.IndexFunc(both.Resets, func(other ConnectionReset) bool { return other.Reason == reset.Reason }); i >= 0 {
			both.Resets[i].Count += reset.Count
		} else {
			both.Resets = append(both.Resets, reset)
		}
	}
	return both
}
