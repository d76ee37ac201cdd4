package provision

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/hack/lab/cluster"
)

// uplink is each machine's interface on the lab's network. On the control plane it is the bridge that joins them all.
const uplink = "eth0"

func kernelHasIPv6() bool {
	_, err := os.Stat("/proc/sys/net/ipv6")
	return err == nil
}

// connect joins the machines to each other, and to nothing else.
func connect(lab *cluster.Lab) error {
	if err := lab.ControlPlane.InNetwork(func() error { return addLinks(lab.Nodes) }); err != nil {
		return fmt.Errorf("the lab needs a kernel with bridge and veth links: %w", err)
	}
	for _, m := range lab.Machines() {
		if m.Chassis != nil {
			continue // It configures its own at each boot.
		}
		if err := m.InNetwork(func() error { return configureNetwork(lab, m) }); err != nil {
			return fmt.Errorf("configure the network of %s: %w", m.Name, err)
		}
	}
	return nil
}

func addLinks(nodes []*cluster.Machine) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = uplink
	// Without an address of its own a bridge borrows a port's, and changes it when that port goes.
	attrs.HardwareAddr = net.HardwareAddr{0x02, 0, 0, 0, 0x77, 0x10}
	bridge := &netlink.Bridge{LinkAttrs: attrs}
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	for _, node := range nodes {
		namespace, err := os.Open(cmp.Or(node.Chassis, node).NetNS())
		if err != nil {
			return err
		}
		defer namespace.Close()
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MasterIndex, attrs.Flags = node.Name, bridge.Index, net.FlagUp
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = uplink, netlink.NsFd(namespace.Fd())
		if err := netlink.LinkAdd(veth); err != nil {
			return err
		}
	}
	return nil
}

// configureNetwork runs in the network namespace of m.
func configureNetwork(lab *cluster.Lab, m *cluster.Machine) error {
	if err := setNetworkSysctls(lab.DualStack); err != nil {
		return err
	}
	var link netlink.Link
	for _, name := range []string{"lo", uplink} {
		var err error
		if link, err = netlink.LinkByName(name); err != nil {
			return err
		}
		if err := netlink.LinkSetUp(link); err != nil {
			return err
		}
	}
	for i, family := range lab.Families() {
		address := &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(m.IPs[i], family.Machines.Bits())), Flags: unix.IFA_F_NODAD}
		if err := netlink.AddrAdd(link, address); err != nil {
			return fmt.Errorf("add address %v: %w", address, err)
		}
		for _, r := range routes(lab, m, i) {
			if err := netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(r.to), Gw: r.via.AsSlice()}); err != nil {
				return fmt.Errorf("add route to %s: %w", r.to, err)
			}
		}
	}
	return nil
}

type route struct {
	to  netip.Prefix
	via netip.Addr
}

// routes returns a machine's routes in the family with that index.
func routes(lab *cluster.Lab, m *cluster.Machine, family int) (all []route) {
	if m != lab.ControlPlane {
		// The default route ends at the control plane, which has none. Packets to ClusterIPs need it to exist.
		gateway := lab.ControlPlane.IPs[family]
		all = append(all, route{netip.PrefixFrom(gateway, 0).Masked(), gateway})
	}
	for _, peer := range lab.Nodes {
		if peer != m && (lab.CNI == "" || m == lab.ControlPlane) {
			all = append(all, route{peer.PodCIDRs[family], peer.IPs[family]})
		}
	}
	return all
}

// setNetworkSysctls writes only settings that belong to the caller's network namespace.
func setNetworkSysctls(dualStack bool) error {
	settings := map[string]string{"ipv4/ip_forward": "1"}
	if dualStack {
		for _, links := range []string{"all", "default", uplink} {
			settings["ipv6/conf/"+links+"/disable_ipv6"] = "0"
			settings["ipv6/conf/"+links+"/forwarding"] = "1"
			settings["ipv6/conf/"+links+"/accept_dad"] = "0"
		}
	}
	for name, value := range settings {
		if err := os.WriteFile(filepath.Join("/proc/sys/net", name), []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
