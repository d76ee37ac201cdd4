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
			func() ([]string, error) { return ownLinksAndAddresses(pod.Addrs, nameLink) },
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

// Oddments describes the pod's permanent neighbours, IPsec policies and arptables.
func Oddments(pod network.Pod) (found []string, err error) {
	err = pod.Enter(func() error {
		s := &Setup{}
		if err := s.read(pod); err != nil {
			return err
		}
		found, err = ownOddments(s.Attachments)
		return err
	})
	return found, err
}

func ownRoutingRules() ([]string, error) {
	standard := [][2]uint32{{32766, unix.RT_TABLE_MAIN}, {32767, unix.RT_TABLE_DEFAULT}}
	rules, _, err := readRules()
	rules = slices.DeleteFunc(rules, func(m routing) bool { return slices.Contains(standard, [2]uint32{m.priority(), m.table()}) })
	return kernel.Collect(rules, routing.describeRule), err
}

func nameLink(link netlink.Link, _ []netlink.Addr) ([]string, error) {
	return []string{fmt.Sprintf("the %s link %s", link.Type(), link.Attrs().Name)}, nil
}

// ownLinksAndAddresses leaves it to further to describe a further link of the CNI's.
func ownLinksAndAddresses(given []netip.Addr, further func(netlink.Link, []netlink.Addr) ([]string, error)) ([]string, error) {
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
		isGiven := func(a netlink.Addr) bool { return slices.Contains(given, outfit.Outer(kernel.ToAddr(a.IP))) }
		if leadsOutside(link) && !slices.ContainsFunc(assigned, isGiven) {
			more, err := further(link, assigned)
			if err != nil {
				return nil, err
			}
			found = append(found, more...)
			continue
		}
		attrs := link.Attrs()
		expected := attrs.Index == kernel.LoopbackIndex || attrs.Flags&net.FlagUp == 0 && slices.Contains(fallbackTunnels, attrs.Name)
		for _, a := range assigned {
			switch addr := kernel.ToAddr(a.IP); {
			case isGiven(a):
				expected = true
			case addr == netip.IPv6Loopback(), addr == netip.AddrFrom4([4]byte{127, 0, 0, 1}),
				addr.Is6() && addr.IsLinkLocalUnicast(), slices.Contains(adopted, addr), kernel.IsEgressOnly(addr) && a.Scope == unix.RT_SCOPE_HOST:
			default:
				found = append(found, fmt.Sprintf("the address %s on %s", addr, attrs.Name))
			}
		}
		if !expected {
			name, _ := nameLink(link, nil)
			found = append(found, name...)
		}
	}
	return found, nil
}

// fallbackTunnels appear in every namespace once their module is loaded.
var fallbackTunnels = []string{"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"}
