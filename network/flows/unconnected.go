package flows

import (
	"net/netip"
	"slices"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// boundPorts holds the address of each UDP socket that has no peer, and that other pods can reach.
type boundPorts map[uint16]netip.Addr

func unconnectedPorts(udp []kernel.Socket) boundPorts {
	bound := boundPorts{}
	for _, s := range udp {
		if s.Remote().Port() == 0 && !s.Local().Addr().IsLoopback() {
			bound[s.Local().Port()] = s.Local().Addr()
		}
	}
	return bound
}

// takeDatagramLoop files a flow as a loop if it leads to such a socket of the pod itself.
func (c *Census) takeDatagramLoop(pod network.Pod, bound boundPorts, f Flow) bool {
	server, served := bound[f.Socket.Dst.Port()]
	if to := f.Socket.Dst.Addr(); !served || f.Socket.Protocol != network.UDP || to != f.Socket.Src.Addr() && !slices.Contains(pod.Addrs, to) {
		return false
	}
	answer := f.Socket.Reverse()
	if server.IsUnspecified() {
		answer.Src = netip.AddrPortFrom(unspecified(answer.Src.Addr()), answer.Src.Port())
	}
	c.Loops = append(c.Loops, Loop{f.Socket, answer})
	return true
}

// unconnectedFlows finds the peers of those sockets, whom only the node's conntrack knows.
func unconnectedFlows(pod network.Pod, outfit address.Outfit, bound boundPorts, known []Flow) ([]Flow, error) {
	if len(bound) == 0 {
		return nil, nil
	}
	tracked, err := kernel.ListEntries()
	if err != nil {
		return nil, err
	}
	connected := map[network.Tuple]bool{}
	for _, f := range known {
		connected[f.Wire] = true
	}
	var flows []Flow
	for _, e := range tracked {
		for _, t := range []network.Tuple{e.Original, e.Reply} {
			if _, ok := bound[t.Src.Port()]; ok && t.Protocol == network.UDP && !connected[t] && slices.Contains(pod.Addrs, t.Src.Addr()) {
				flows = append(flows, Flow{Kind: Unconnected, Wire: t})
			}
		}
	}
	arriving := kernel.Collect(flows, func(f Flow) network.Tuple {
		if bound[f.Wire.Src.Port()] == f.Wire.Src.Addr() {
			return f.Wire.Reverse()
		}
		return outfit.Arriving(f.Wire.Reverse())
	})
	entries, err := entriesIn(pod, arriving)
	if err != nil {
		return nil, err
	}
	for i := range flows {
		f := &flows[i]
		f.Socket = entries[i].Opposite(arriving[i])
		if port := f.Socket.Src.Port(); bound[port].IsUnspecified() {
			f.Socket.Src = netip.AddrPortFrom(unspecified(f.Socket.Src.Addr()), port)
		}
	}
	return flows, nil
}

func unspecified(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
