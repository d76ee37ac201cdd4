package flows

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// UsedAddresses returns every address that a socket of the pod has or may soon have. held lists those of the sockets that
// its processes have open: the kernel lists no connection that has been reset, and its socket still has an address.
func UsedAddresses(pod network.Pod, held func() []netip.Addr) ([]netip.Addr, error) {
	used := slices.Clone(pod.Addrs)
	var earlier, inUse []netip.Addr
	err := pod.Enter(func() (err error) {
		outfit, wornErr := address.Worn(pod.Addrs)
		used = slices.AppendSeq(used, maps.Values(outfit))
		earlier, err = address.AdoptedAddresses()
		assigned, listErr := netlink.AddrList(nil, netlink.FAMILY_V4)
		for _, a := range assigned {
			if addr := kernel.ToAddr(a.IP); kernel.IsEgressOnly(addr) && a.Scope == unix.RT_SCOPE_HOST {
				earlier = append(earlier, addr)
			} else if kernel.IsEgressOnly(addr) {
				used = append(used, addr)
			}
		}
		if err := errors.Join(err, wornErr, listErr); err != nil || len(earlier) == 0 {
			return err
		}
		tcp, tcpErr := kernel.ListSockets(unix.IPPROTO_TCP, kernel.AllStates&^(1<<unix.BPF_TCP_TIME_WAIT), 0)
		udp, udpErr := kernel.ListSockets(unix.IPPROTO_UDP, kernel.AllStates, 0)
		for _, s := range slices.Concat(tcp, udp) {
			if inUse = append(inUse, s.Local().Addr()); s.Local().Addr().IsLoopback() {
				inUse = append(inUse, s.Remote().Addr())
			}
		}
		return errors.Join(tcpErr, udpErr)
	})
	for _, addr := range earlier {
		if !slices.Contains(inUse, addr) {
			inUse = append(inUse, held()...)
			break
		}
	}
	return append(used, slices.DeleteFunc(earlier, func(addr netip.Addr) bool { return !slices.Contains(inUse, addr) || slices.Contains(used, addr) })...), err
}

// BoundTo describes a socket of the pod that takes connections or datagrams only at one of its present addresses, or is empty.
func BoundTo(pod network.Pod) (found string, err error) {
	err = pod.Enter(func() error {
		tcp, tcpErr := kernel.ListSockets(unix.IPPROTO_TCP, 1<<unix.BPF_TCP_LISTEN, 0)
		udp, udpErr := kernel.ListSockets(unix.IPPROTO_UDP, 1<<unix.BPF_TCP_CLOSE, 0)
		for _, s := range slices.Concat(udp, tcp) {
			if slices.Contains(pod.Addrs, s.Local().Addr()) {
				found = "a socket is bound to " + s.Local().String()
			}
		}
		return errors.Join(tcpErr, udpErr)
	})
	return found, err
}

// Calls reports whether the pod has a TCP connection to a server, or has had one within a minute.
// An unspecified address stands for any.
func Calls(pod network.Pod, server netip.AddrPort) (calls bool, err error) {
	err = pod.Enter(func() error {
		sockets, err := kernel.ListSockets(unix.IPPROTO_TCP, kernel.AllStates, 0)
		calls = slices.ContainsFunc(sockets, func(s kernel.Socket) bool {
			return s.Remote() == server || server.Addr().IsUnspecified() && s.Remote().Port() == server.Port()
		})
		return err
	})
	return calls, err
}
