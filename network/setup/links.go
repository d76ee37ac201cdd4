package setup

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// attachment is how the CNI gave the pod one of its addresses.
type attachment struct {
	// Addr has the length of its subnet.
	Addr    netip.Prefix `json:"addr"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	Link    uint32       `json:"link"`
	MTU     int          `json:"mtu"`
}

// readAttachments reads the calling thread's namespace, which has these routes.
func readAttachments(addrs []netip.Addr, routes []routing) (found []attachment, err error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, a := range assigned {
		addr := kernel.ToAddr(a.IP)
		if !slices.Contains(addrs, addr) {
			continue
		}
		link, err := netlink.LinkByIndex(a.LinkIndex)
		if err != nil {
			return nil, err
		}
		bits, _ := a.Mask.Size()
		at := attachment{Addr: netip.PrefixFrom(addr, bits), Link: uint32(a.LinkIndex), MTU: link.Attrs().MTU}
		if i := slices.IndexFunc(routes, func(m routing) bool { return m.Header.Family == kernel.FamilyOf(addr).Proto && m.isDefault() }); i >= 0 {
			at.Gateway = routes[i].gateway()
		}
		found = append(found, at)
	}
	return found, err
}

// gatewayHost is the gateway's place in the pod's subnet, or nil if it is outside.
func (a attachment) gatewayHost() []byte {
	if !a.Addr.Contains(a.Gateway) {
		return nil
	}
	host := a.Gateway.AsSlice()
	for i, b := range a.Addr.Masked().Addr().AsSlice() {
		host[i] ^= b
	}
	return host
}

func renumber(from, to []attachment) renumbering {
	r := renumbering{map[netip.Addr]netip.Addr{}, map[netip.Prefix]netip.Prefix{}, map[uint32]uint32{}, map[netip.Addr]bool{}}
	for _, old := range from {
		i := slices.IndexFunc(to, func(a attachment) bool { return a.Addr.Addr().BitLen() == old.Addr.Addr().BitLen() })
		if i < 0 {
			continue
		}
		now := to[i]
		r.addrs[old.Addr.Addr()], r.links[old.Link] = now.Addr.Addr(), now.Link
		if !old.Addr.IsSingleIP() {
			r.subnets[old.Addr.Masked()] = now.Addr.Masked()
		}
		// A gateway in another place of the subnet is one that the pod chose.
		if old.Gateway.IsValid() && old.Gateway.BitLen() == now.Gateway.BitLen() && slices.Equal(old.gatewayHost(), now.gatewayHost()) {
			r.addrs[old.Gateway] = now.Gateway
		}
	}
	return r
}

// lowerMTUs carries an MTU that is lower than the CNI's here. A higher one would not work.
func lowerMTUs(from, to []attachment, r renumbering) error {
	for _, old := range from {
		for _, now := range to {
			if r.links[old.Link] == now.Link && old.MTU < now.MTU {
				if err := netlink.LinkSetMTU(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(now.Link)}}, old.MTU); err != nil {
					return &Error{fmt.Sprint("the MTU ", old.MTU), err}
				}
			}
		}
	}
	return nil
}

// ownTrafficControl names the qdiscs and XDP programs that the kernel did not attach itself.
func ownTrafficControl() (found []string, err error) {
	links, err := netlink.LinkList()
	for _, link := range links {
		qdiscs, err := netlink.QdiscList(link)
		if err != nil {
			return nil, err
		}
		for _, q := range qdiscs {
			if q.Attrs().Handle != 0 {
				found = append(found, fmt.Sprintf("the %s qdisc on %s", q.Type(), link.Attrs().Name))
			}
		}
		if xdp := link.Attrs().Xdp; xdp != nil && xdp.Attached {
			found = append(found, "an XDP program on "+link.Attrs().Name)
		}
	}
	return found, err
}

// ownOddments names what else the calling thread's namespace has that no move carries.
func ownOddments(attachments []attachment) (found []string, err error) {
	neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
	for _, n := range neighbours {
		// Some CNIs pin their gateway.
		isGateway := func(a attachment) bool { return a.Gateway == kernel.ToAddr(n.IP) }
		if n.State&netlink.NUD_PERMANENT != 0 && n.IP != nil && !slices.ContainsFunc(attachments, isGateway) {
			found = append(found, fmt.Sprint("a permanent neighbour entry for ", n.IP))
		}
	}
	policies, policyErr := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	if len(policies) > 0 {
		found = append(found, "IPsec policies")
	}
	if errors.Is(policyErr, unix.EPROTONOSUPPORT) {
		policyErr = nil
	}
	if tables, _ := os.ReadFile("/proc/thread-self/net/arp_tables_names"); len(tables) > 0 {
		found = append(found, "legacy arptables")
	}
	return found, errors.Join(err, policyErr)
}
