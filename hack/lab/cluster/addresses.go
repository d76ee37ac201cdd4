package cluster

import "net/netip"

// Family is the lab's address plan in one IP family.
type Family struct {
	Machines, Services, Pods netip.Prefix
}

var (
	ipv4 = Family{
		Machines: netip.MustParsePrefix("10.77.0.0/24"),
		Services: netip.MustParsePrefix("10.78.0.0/16"),
		Pods:     netip.MustParsePrefix("10.79.0.0/16"),
	}
	ipv6 = Family{
		Machines: netip.MustParsePrefix("fd00:77::/64"),
		Services: netip.MustParsePrefix("fd00:78::/112"),
		Pods:     netip.MustParsePrefix("fd00:79::/56"),
	}
)

// DNS is the ClusterIP of CoreDNS.
var DNS = netip.MustParseAddr("10.78.0.10")

// Families returns the lab's address plans, IPv4 first.
func (s State) Families() []Family {
	if s.DualStack {
		return []Family{ipv4, ipv6}
	}
	return []Family{ipv4}
}

// machineIP numbers the control plane 10 and the nodes from 11.
func (f Family) machineIP(index int) netip.Addr {
	address := f.Machines.Addr().AsSlice()
	address[len(address)-1] = byte(10 + index)
	ip, _ := netip.AddrFromSlice(address)
	return ip
}

// podCIDR puts the node's number in the byte after the prefix of all pods.
func (f Family) podCIDR(index int) netip.Prefix {
	address := f.Pods.Addr().AsSlice()
	address[f.Pods.Bits()/8] = byte(index)
	ip, _ := netip.AddrFromSlice(address)
	return netip.PrefixFrom(ip, f.Pods.Bits()+8)
}
