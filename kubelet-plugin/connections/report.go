package connections

import (
	"slices"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	connectionsv1 "drover.dev/drover/proto/connections/v1"
)

func (f finding) outcome() *connectionsv1.Outcome {
	outcome := &connectionsv1.Outcome{ResetReason: string(f.reset)}
	if f.relayed && f.reset == "" {
		outcome.Relay = f.node
	}
	return outcome
}

// tally takes an outcome for each of the census's flows.
func tally(census flows.Census, outcomes []*connectionsv1.Outcome) *v1alpha1.ConnectionReport {
	report := &v1alpha1.ConnectionReport{Kept: int32(len(census.Loops))}
	for i, f := range census.Flows {
		isUDP := f.Socket.Protocol == network.UDP
		if isUDP && outcomes[i].GetResetReason() == "" {
			report.UDPKept++
		}
		switch reason, relay := outcomes[i].GetResetReason(), outcomes[i].GetRelay(); {
		case f.Kubelet:
		case reason == "" && relay != "":
			report.Kept++
			report.Relayed++
			if !slices.Contains(report.RelayNodes, relay) {
				report.RelayNodes = append(report.RelayNodes, relay)
			}
		case reason == "":
			report.Kept++
		case !isUDP:
			countReset(report, v1alpha1.ResetReason(reason), f)
		// Conntrack remembers a peer for minutes after that has closed its socket.
		case f.Kind != flows.Unconnected || reason != string(v1alpha1.ResetPeerNotFound):
			report.UDPLost++
		}
	}
	for _, f := range census.Unaccepted {
		countReset(report, v1alpha1.ResetNotAccepted, f)
	}
	slices.Sort(report.RelayNodes)
	return report
}

func countReset(report *v1alpha1.ConnectionReport, reason v1alpha1.ResetReason, f flows.Flow) {
	i := slices.IndexFunc(report.Resets, func(r v1alpha1.ConnectionReset) bool { return r.Reason == reason })
	if i < 0 {
		i, report.Resets = len(report.Resets), append(report.Resets, v1alpha1.ConnectionReset{Reason: reason, Message: reason.Explain()})
	}
	reset := &report.Resets[i]
	report.Reset++
	reset.Count++
	if peer := f.Socket.Dst.String(); len(reset.Peers) < v1alpha1.MaxResetPeers && !slices.Contains(reset.Peers, peer) {
		reset.Peers = append(reset.Peers, peer)
	}
}
