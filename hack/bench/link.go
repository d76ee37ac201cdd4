package main

import (
	"fmt"

	"github.com/vishvananda/netlink"

	"drover.dev/drover/hack/lab/cluster"
)

// slowLinkRate is 1 Gbit/s, in bytes a second.
const slowLinkRate = 125_000_000

// limitLink holds all that a node sends to that many bytes a second, until lift is called.
func limitLink(node *cluster.Machine, rate uint64) (lift func() error, err error) {
	const burst, queue = 256 << 10, 1 << 20
	var shaper *netlink.Tbf
	err = node.InNetwork(func() error {
		uplink, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		shaper = &netlink.Tbf{
			QdiscAttrs: netlink.QdiscAttrs{LinkIndex: uplink.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
			Rate:       rate, Buffer: netlink.Xmittime(rate, burst), Limit: queue,
		}
		return netlink.QdiscReplace(shaper)
	})
	if err != nil {
		return nil, fmt.Errorf("limit the link of %s: %w", node.Name, err)
	}
	return func() error { return node.InNetwork(func() error { return netlink.QdiscDel(shaper) }) }, nil
}
