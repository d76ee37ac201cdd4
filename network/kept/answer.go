package kept

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// routeProtocol marks the routes that Answer makes.
const routeProtocol = 0xD2

// Answer has the node answer neighbour discovery for those addresses, and for no others that it was given before.
// Pods on one bridge ask there for each other's, and would never send a packet that could be translated.
//
// Each gets a route, by which it is found again. For IPv4 that leads to the loopback link, since the kernel answers
// only for what it routes through another link.
func Answer(vacant []netip.Addr) error {
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	for _, r := range routes {
		if r.Protocol != routeProtocol {
			continue
		}
		if addr := kernel.ToAddr(r.Dst.IP); !slices.Contains(vacant, addr) {
			if proxy := proxyFor(addr, routes); proxy != nil {
				_ = netlink.NeighDel(proxy) // It is gone if its link went down.
			}
			err = errors.Join(err, netlink.RouteDel(&r))
		}
	}
	for _, addr := range vacant {
		if proxy := proxyFor(addr, routes); proxy != nil {
			err = errors.Join(err, answerFor(addr, proxy))
		}
	}
	if err != nil {
		return fmt.Errorf("answer for kept addresses: %w", err)
	}
	return nil
}

// proxyFor returns nil if no link has the address in its subnet.
func proxyFor(addr netip.Addr, routes []netlink.Route) *netlink.Neigh {
	i := slices.IndexFunc(routes, func(r netlink.Route) bool { return r.Protocol == unix.RTPROT_KERNEL && r.Dst.Contains(addr.AsSlice()) })
	if i < 0 {
		return nil
	}
	return &netlink.Neigh{LinkIndex: routes[i].LinkIndex, IP: addr.AsSlice(), Flags: netlink.NTF_PROXY}
}

func answerFor(addr netip.Addr, proxy *netlink.Neigh) error {
	link, err := netlink.LinkByIndex(proxy.LinkIndex)
	if err != nil {
		return err
	}
	family, name := kernel.FamilyOf(addr).Name, link.Attrs().Name
	route := &netlink.Route{Dst: kernel.HostNet(addr), LinkIndex: kernel.LoopbackIndex, Protocol: routeProtocol}
	if addr.Is6() {
		route.LinkIndex = proxy.LinkIndex
		err = kernel.SetSysctl("ipv6/conf/"+name+"/proxy_ndp", "1")
	}
	return errors.Join(err, kernel.SetSysctl(family+"/neigh/"+name+"/proxy_delay", "0"), netlink.RouteReplace(route), netlink.NeighSet(proxy))
}
