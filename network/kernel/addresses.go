package kernel

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
)

// SetSysctl writes a setting under /proc/sys/net in the calling thread's namespace.
func SetSysctl(name, value string) error {
	return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0)
}

// ToAddr unmaps an IPv4 address.
func ToAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// HostNet returns the network that has only that address.
func HostNet(addr netip.Addr) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}
}

// SameFamily returns the first of addrs that has the family of like.
func SameFamily(addrs []netip.Addr, like netip.Addr) (netip.Addr, bool) {
	for _, addr := range addrs {
		if addr.Is4() == like.Is4() {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// LinksWith returns the links that carry addrs in the calling thread's namespace.
func LinksWith(addrs []netip.Addr) ([]netlink.Link, error) {
	assigned, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	var links []netlink.Link
	for _, addr := range addrs {
		i := slices.IndexFunc(assigned, func(a netlink.Addr) bool { return ToAddr(a.IP) == addr })
		if i < 0 {
			return nil, fmt.Errorf("no interface of the pod has the address %s", addr)
		}
		link, err := netlink.LinkByIndex(assigned[i].LinkIndex)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().Index == link.Attrs().Index }) {
			links = append(links, link)
		}
	}
	return links, nil
}

// IsEgressOnly reports whether a pod's address is one that only its node knows, which masquerades what comes from it.
func IsEgressOnly(addr netip.Addr) bool { return addr.Is4() && addr.IsLinkLocalUnicast() }
