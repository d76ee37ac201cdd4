// Package flows finds a pod's connections, and points both ends of each at its replacement.
package flows

import (
	"crypto/ed25519"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// FlowKind says what the pod has at its end of a flow.
type FlowKind int

const (
	// Connected is a TCP connection, or a connected UDP socket.
	Connected FlowKind = iota
	// Unconnected is a UDP socket that has exchanged datagrams with the peer.
	Unconnected
	// Opening is a SYN that the pod has not seen yet.
	Opening
)

// Flow is the traffic between a pod and one socket elsewhere. Its tuples are those of the packets
// that the pod sends.
type Flow struct {
	Kind FlowKind
	// Inbound means that the peer opened the flow.
	Inbound bool
	// Socket is what the pod's socket sends. It has no source address if the socket takes any.
	Socket network.Tuple
	// Wire is what leaves the pod, after the translation that an earlier move left.
	Wire network.Tuple
	// Far is what reaches the peer's node, after a Service's translation.
	Far network.Tuple
	// Hidden means that this node shows the peer another address than the pod's, so that the
	// flow's other end is to be sought here.
	Hidden bool
	// Masked is what leaves this node for a hidden flow. If it goes to another node, the other end can be there instead.
	Masked network.Tuple
	// Voucher is this node's signature, by which that one knows Masked to be the pod's.
	Voucher [ed25519.SignatureSize]byte
	// Strange means that a process outside the pod holds the socket, or the other end inside the pod's namespace. A mesh's
	// node proxy does. That does not move.
	Strange bool
	// Admitted means that policy allowed the flow: packets have passed both ways, or as far as the node's masquerading.
	Admitted bool
	// Kubelet means that the peer is this node's kubelet. Such a connection must not be carried:
	// the kubelet would use it again for the old pod's preStop hook.
	Kubelet bool
	// Mark is the connection mark that the pod's own firewall gave the flow.
	Mark uint32
}

// Loop is a connection of a pod with itself, by way of its own address or a Service. Its tuples
// are what the two sockets send. The server's has no source address if its socket takes any.
type Loop struct{ Client, Server network.Tuple }

// Census lists a pod's flows. Those between loopback addresses need no care and are left out,
// unless the pod's firewall redirects them.
type Census struct {
	Flows []Flow
	Loops []Loop
	// Unaccepted are connections that no process holds yet, and so no checkpoint.
	Unaccepted []Flow
	// Closing are connections that no process holds any more, and whose last bytes are on their way.
	Closing []Flow
}

// TakeCensus lists the pod's flows. It is exact only while the pod is frozen and locked. strangers is given
// the inodes of sockets, and returns those that no process of the pod holds.
func TakeCensus(pod network.Pod, strangers func(inodes []uint32) []uint32) (census Census, err error) {
	var tcp, udp []kernel.Socket
	var outfit address.Outfit
	err = pod.Enter(func() (err error) {
		if outfit, err = address.Worn(pod.Addrs); err != nil {
			return err
		}
		const unconnected = 1<<unix.BPF_TCP_CLOSE | 1<<unix.BPF_TCP_TIME_WAIT | 1<<kernel.BoundInactive
		// The restored socket sends its SYN again, which then is a new connection like any other.
		if tcp, err = kernel.ListSockets(unix.IPPROTO_TCP, kernel.AllStates&^unconnected&^(1<<unix.BPF_TCP_SYN_SENT), 0); err == nil {
			udp, err = kernel.ListSockets(unix.IPPROTO_UDP, kernel.AllStates, 0)
		}
		return err
	})
	if err == nil {
		err = census.take(pod, outfit, tcp, udp, strangers)
	}
	if err != nil {
		return Census{}, fmt.Errorf("list the pod's connections: %w", err)
	}
	return census, nil
}

func (c *Census) take(pod network.Pod, outfit address.Outfit, tcp, udp []kernel.Socket, strangers func([]uint32) []uint32) error {
	listening := map[uint16]bool{}
	for _, s := range tcp {
		listening[s.Local().Port()] = listening[s.Local().Port()] || s.State == unix.BPF_TCP_LISTEN
	}
	var flows []Flow
	unheld, byInode := map[network.Tuple]kernel.Socket{}, map[uint32]int{}
	for protocol, sockets := range map[network.Protocol][]kernel.Socket{network.TCP: tcp, network.UDP: udp} {
		for _, s := range sockets {
			sends := network.Tuple{Protocol: protocol, Src: s.Local(), Dst: s.Remote()}
			if sends.Dst.Port() == 0 {
				continue
			}
			flows = append(flows, Flow{Socket: sends, Inbound: protocol == network.TCP && listening[sends.Src.Port()]})
			if s.Inode == 0 {
				unheld[sends] = s
			} else {
				byInode[s.Inode] = len(flows) - 1
			}
		}
	}
	for _, inode := range strangers(slices.Collect(maps.Keys(byInode))) {
		flows[byInode[inode]].Strange = true
	}
	entries, err := entriesIn(pod, kernel.Collect(flows, func(f Flow) network.Tuple { return f.Socket }))
	if err != nil {
		return err
	}
	for i := range flows {
		flows[i].Wire = entries[i].Opposite(flows[i].Socket).Reverse()
		if entries[i] != nil && entries[i].Mark != loopMark {
			flows[i].Mark = entries[i].Mark
		}
		// An adopted address is translated only once a packet has been sent, and on loopback without conntrack.
		untracked := entries[i] == nil || entries[i].Mark != loopMark && entries[i].Status&kernel.StatusTranslated == 0
		from, to := &flows[i].Wire.Src, flows[i].Wire.Dst.Addr()
		if present := outfit.Outer(from.Addr()); present != from.Addr() {
			// One that is worn is translated as it leaves, or if it meets the present one.
			if to != from.Addr() && !to.IsLoopback() {
				*from = netip.AddrPortFrom(present, from.Port())
			}
		} else if untracked && !slices.Contains(pod.Addrs, from.Addr()) && from.Addr().IsGlobalUnicast() {
			if present, ok := kernel.SameFamily(pod.Addrs, from.Addr()); ok {
				*from = netip.AddrPortFrom(present, from.Port())
			}
		}
	}
	flows = slices.DeleteFunc(flows, func(f Flow) bool {
		return f.Socket.Src.Addr().IsLoopback() && f.Socket.Dst.Addr().IsLoopback() && f.Wire == f.Socket
	})
	bound := unconnectedPorts(udp)
	flows = slices.DeleteFunc(flows, func(f Flow) bool { return c.takeDatagramLoop(pod, bound, f) })
	more, err := unconnectedFlows(pod, outfit, bound, flows)
	if err != nil {
		return err
	}
	flows = append(flows, more...)
	answers, err := trace(flows)
	if err != nil {
		return err
	}
	c.sort(flows, answers, unheld)
	return nil
}

func entriesIn(pod network.Pod, tuples []network.Tuple) (entries []*kernel.Entry, err error) {
	err = pod.Enter(func() error { entries, err = kernel.GetEntries(tuples); return err })
	return entries, err
}

// trace follows each flow through the node's conntrack, and returns what its other end sends.
func trace(flows []Flow) ([]network.Tuple, error) {
	entries, err := kernel.GetEntries(kernel.Collect(flows, func(f Flow) network.Tuple { return f.Wire }))
	if err != nil {
		return nil, err
	}
	answers := make([]network.Tuple, len(flows))
	for i, e := range entries {
		f := &flows[i]
		answers[i] = e.Opposite(f.Wire)
		f.Far = answers[i].Reverse()
		if f.Hidden = f.Far.Src.Addr() != f.Wire.Src.Addr(); f.Hidden {
			f.Masked, f.Far = f.Far, f.Wire
		}
		f.Admitted = f.Wire.Protocol == network.TCP || f.Hidden || e != nil && e.Status&kernel.StatusSeenReply != 0
		if f.Wire.Protocol == network.UDP && e != nil {
			f.Inbound = e.Reply == f.Wire
		}
	}
	return answers, nil
}

// sort files each flow. One is half of a loop if its answers come from another of the pod's flows.
func (c *Census) sort(flows []Flow, answers []network.Tuple, unheld map[network.Tuple]kernel.Socket) {
	senders := map[network.Tuple]Flow{}
	for _, f := range flows {
		senders[f.Wire] = f
	}
	for _, f := range flows {
		senders[f.Socket] = f
	}
	looped := map[network.Tuple]bool{}
	for i, f := range flows {
		other, loops := senders[answers[i]]
		switch s, free := unheld[f.Socket]; {
		case free && s.Closing():
			c.Closing = append(c.Closing, f)
		case free:
			c.Unaccepted = append(c.Unaccepted, f)
		case !loops:
			c.Flows = append(c.Flows, f)
		case f.Strange:
		case other.Strange:
			f.Strange = true
			c.Flows = append(c.Flows, f)
		case looped[f.Socket] || f.Kind != Connected || other.Kind != Connected:
		case f.Inbound:
			c.Loops = append(c.Loops, Loop{other.Socket, f.Socket})
			looped[other.Socket] = true
		default:
			c.Loops = append(c.Loops, Loop{f.Socket, other.Socket})
			looped[other.Socket] = true
		}
	}
}

// TraceOpenings returns the flows that SYNs with the given tuples begin.
func TraceOpenings(syns []network.Tuple) ([]Flow, error) {
	flows := kernel.Collect(syns, func(t network.Tuple) Flow {
		return Flow{Kind: Opening, Inbound: true, Socket: t.Reverse(), Wire: t.Reverse()}
	})
	_, err := trace(flows)
	return flows, err
}

// Forget deletes the node's conntrack entries for flows that have been carried away, so that the
// next holder of the pod's address inherits none. Those of hidden flows stay: without one, this node
// would answer a late packet with a reset, which the peer would heed.
func Forget(flows []Flow) error {
	flows = slices.DeleteFunc(slices.Clone(flows), func(f Flow) bool { return f.Hidden })
	return kernel.RemoveEntries(kernel.Collect(flows, func(f Flow) network.Tuple { return f.Wire }))
}
