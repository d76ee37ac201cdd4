package setup

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// leadsOutside reports whether a link's peer or parent is in another namespace. Only the CNI can have made such a link.
func leadsOutside(link netlink.Link) bool { return link.Attrs().NetNsID >= 0 }

// socketsAt describes the sockets that need a further link's addresses, which the replacement's will not have. A
// link-local one only serves to leave the node, as that of EKS's v4if0 does, so its connections are merely reset.
func socketsAt(link netlink.Link, assigned []netlink.Addr) (found []string, err error) {
	addrs := kernel.Collect(assigned, func(a netlink.Addr) netip.Addr { return kernel.ToAddr(a.IP) })
	tcp, tcpErr := kernel.ListSockets(unix.IPPROTO_TCP, kernel.AllStates&^(1<<unix.BPF_TCP_TIME_WAIT), 0)
	udp, udpErr := kernel.ListSockets(unix.IPPROTO_UDP, kernel.AllStates, 0)
	for i, s := range slices.Concat(tcp, udp) {
		addr := s.Local().Addr()
		if slices.Contains(addrs, addr) && (i >= len(tcp) || s.State == unix.BPF_TCP_LISTEN || !kernel.IsEgressOnly(addr)) {
			found = append(found, fmt.Sprintf("a socket at the address %s of its further link %s", addr, link.Attrs().Name))
		}
	}
	return found, errors.Join(tcpErr, udpErr)
}
