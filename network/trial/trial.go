// Package trial tries in a namespace of its own what a move does to a pod's network.
package trial

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
)

var present, earlier = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.1")

// Run names the first thing that the kernel cannot do, with the options that it needs for that.
func Run(ctx context.Context) error {
	ns, err := newNamespace()
	if err != nil {
		return fmt.Errorf("the kernel cannot make a network namespace (CONFIG_NET_NS): %w", err)
	}
	defer func() { _ = ns.Close() }()
	pod := network.Pod{NetNS: fmt.Sprint("/proc/self/fd/", int(ns)), Addrs: []netip.Addr{present}}
	for _, step := range []struct {
		what string
		try  func() error
	}{
		{"make a link (CONFIG_VETH)", func() error { return pod.Enter(connect) }},
		{"abort a connection (CONFIG_INET_DIAG_DESTROY)", func() error { return pod.Enter(func() error { return abort(ctx) }) }},
		{"write a conntrack entry (CONFIG_NF_CT_NETLINK, CONFIG_NF_NAT)", func() error { return pod.Enter(translate) }},
		{"keep an address (CONFIG_NF_TABLES_INET, CONFIG_NFT_SOCKET)", func() error { return address.Wear(pod, []netip.Addr{earlier}) }},
		{"lock a pod's traffic (CONFIG_NETFILTER_INGRESS, CONFIG_NF_CONNTRACK_ZONES, CONFIG_NFT_NAT, CONFIG_NFT_MASQ, CONFIG_NFT_REJECT)", func() error { return engage(pod) }},
	} {
		if err := step.try(); err != nil {
			return fmt.Errorf("the kernel cannot %s: %w", step.what, err)
		}
	}
	return nil
}

func newNamespace() (ns netns.NsHandle, err error) {
	err = proc.OnSpareThread(func() (err error) { ns, err = netns.New(); return err })
	return ns, err
}

func connect() error {
	link := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "eth0", Flags: net.FlagUp}, PeerName: "eth1"}
	if err := netlink.LinkAdd(link); err != nil {
		return err
	}
	return errors.Join(netlink.AddrAdd(link, &netlink.Addr{IPNet: kernel.HostNet(present)}),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: kernel.LoopbackIndex}}))
}

func abort(ctx context.Context) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp4", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp4", listener.Addr().String())
	if err != nil {
		return err
	}
	sends := network.Tuple{Protocol: network.TCP, Src: netip.MustParseAddrPort(conn.LocalAddr().String()), Dst: netip.MustParseAddrPort(listener.Addr().String())}
	return errors.Join(kernel.Abort([]network.Tuple{sends}), conn.Close())
}

func translate() error {
	to := func(addr netip.Addr) network.Tuple {
		return network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(present, 1), Dst: netip.AddrPortFrom(addr, 2)}
	}
	return kernel.PutEntries([]kernel.Entry{kernel.Joining(to(earlier), to(present).Reverse(), time.Second)})
}

func engage(pod network.Pod) error {
	l, err := lock.Prepare(pod)
	if err != nil {
		return err
	}
	return errors.Join(l.Engage(), l.Close())
}
