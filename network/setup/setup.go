// Package setup reads the firewall rules, routes and sysctls that a pod has made for itself, and makes them again.
package setup

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// Own describes the pod's firewall rules, routing rules, qdiscs, links and addresses,
// beyond those of a plain pod.
// Only a comparison tells the pod's routes from the CNI's: see [Routes].
func Own(pod network.Pod) ([]string, error) {
	var found []string
	err := pod.Enter(func() error {
		for _, inspect := range []func() ([]string, error){
			ownNftables, ownLegacyIptables, ownRoutingRules, ownTrafficControl,
			func() ([]string, error) { return ownLinksAndAddresses(pod.Addrs) },
		} {
			more, err := inspect()
			if err != nil {
				return err
			}
			found = append(found, more...)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("inspect the pod's network: %w", err)
	}
	return found, nil
}

func ownRoutingRules() ([]string, error) {
	standard := [][2]uint32{{32766, unix.RT_TABLE_MAIN}, {32767, unix.RT_TABLE_DEFAULT}}
	rules, _, err := readRules()
	rules = slices.DeleteFunc(rules, func(m routing) bool { return slices.Contains(standard, [2]uint32{m.priority(), m.table()}) })
	return kernel.Collect(rules, routing.describeRule), err
}

func ownLinksAndAddresses(given []netip.Addr) ([]string, error) {
	adopted, err := address.AdoptedAddresses()
	if err != nil {
		return nil, err
	}
	outfit, wornErr := address.Worn(given)
	links, err := netlink.LinkList()
	if err := errors.Join(err, wornErr); err != nil {
		return nil, err
	}
	var found []string
	for _, link := range links {
		assigned, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		if err != nil {
			return nil, err
		}
		attrs := link.Attrs()
		expected := attrs.Index == kernel.LoopbackIndex || attrs.Flags&net.FlagUp == 0 && slices.Contains(fallbackTunnels, attrs.Name)
		for _, a := range assigned {
			switch addr := kernel.ToAddr(a.IP); {
			case slices.Contains(given, outfit.Outer(addr)):
				expected = true
			case addr == netip.IPv6Loopback(), addr == netip.AddrFrom4([4]byte{127, 0, 0, 1}),
				addr.Is6() && addr.IsLinkLocalUnicast(), slices.Contains(adopted, addr):
			default:
				found = append(found, fmt.Sprintf("the address %s on %s", addr, attrs.Name))
			}
		}
		if !expected {
			found = append(found, fmt.Sprintf("the %s link %s", link.Type(), attrs.Name))
		}
	}
	return found, nil
}

// fallbackTunnels appear in every namespace once their module is loaded.
var fallbackTunnels = []string{"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"}
