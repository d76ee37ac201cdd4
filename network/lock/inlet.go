package lock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// feed sends frames into a pod's link from its other end, on the node.
type feed struct {
	fd, peer int
	// ethernet is the two MAC addresses of a frame for the link.
	ethernet []byte
}

// openFeed returns nil for a link that is not a veth pair with its other end on the node.
func openFeed(ns netns.NsHandle, link netlink.Link) (*feed, error) {
	if link.Type() != "veth" {
		return nil, nil
	}
	peer, err := netlink.LinkByIndex(link.Attrs().ParentIndex)
	if errors.As(err, &netlink.LinkNotFoundError{}) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	id, err := netlink.GetNetNsIdByFd(int(ns))
	if err != nil {
		return nil, err
	}
	if id < 0 || peer.Attrs().NetNsID != id || peer.Attrs().ParentIndex != link.Attrs().Index {
		return nil, nil
	}
	fd, err := packetSocket()
	if err != nil {
		return nil, err
	}
	return &feed{fd, peer.Attrs().Index, slices.Concat(link.Attrs().HardwareAddr, peer.Attrs().HardwareAddr)}, nil
}

// send reports nothing: a frame that cannot be sent is an ordinary lost packet.
func (f *feed) send(frame kernel.Frame) {
	etherType := binary.NativeEndian.Uint16(frame[kernel.IPOffset-2:])
	_ = unix.Sendto(f.fd, frame, unix.MSG_DONTWAIT, &unix.SockaddrLinklayer{Ifindex: f.peer, Protocol: etherType})
}

// Inlet hands a pod the frames that its predecessor's lock held. It does not keep the pod's namespace alive.
type Inlet struct{ feeds map[netip.Addr]*feed }

// OpenInlet succeeds for any kind of link, but only a veth pair takes frames.
func OpenInlet(pod network.Pod) (*Inlet, error) {
	ns, err := pod.OpenNamespace()
	if err != nil {
		return nil, err
	}
	defer func() { _ = ns.Close() }()
	inlet := &Inlet{map[netip.Addr]*feed{}}
	for _, addr := range pod.Addrs {
		var links []netlink.Link
		if err = network.EnterNamespace(ns, func() (err error) { links, err = kernel.LinksWith([]netip.Addr{addr}); return err }); err == nil {
			inlet.feeds[addr], err = openFeed(ns, links[0])
		}
		if err != nil {
			inlet.Close()
			return nil, fmt.Errorf("reach the pod's link: %w", err)
		}
	}
	return inlet, nil
}

// Deliver sends a frame as a packet with another tuple, of the same protocol and family.
func (in *Inlet) Deliver(frame kernel.Frame, as network.Tuple) {
	if f := in.feeds[as.Dst.Addr()]; f != nil {
		f.send(frame.Readdressed(as, f.ethernet))
	}
}

// Close takes tens of milliseconds.
func (in *Inlet) Close() {
	for _, f := range in.feeds {
		if f != nil {
			_ = unix.Close(f.fd)
		}
	}
	in.feeds = nil
}
