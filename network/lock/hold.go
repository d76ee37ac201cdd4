package lock

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

const (
	// holdBytes bounds the kernel memory for held packets, for each link and address family: some
	// 40,000 small packets. Later ones are dropped, and TCP sends them again.
	holdBytes = 32 << 20
	// maxFrame fits the largest segmentation-offload packet.
	maxFrame = 512 << 10
)

// hold keeps the packets that the lock drops on one link. They wait in the receive queues of
// packet sockets, and enter the link again from its other end, so that the pod cannot tell them
// from packets that were merely slow.
type hold struct {
	*feed
	queues []int // in the pod
	frame  []byte
}

// openHold returns nil for a link that is not a veth pair with its other end on the node.
func openHold(ns netns.NsHandle, link netlink.Link) (*hold, error) {
	feed, err := openFeed(ns, link)
	if feed == nil {
		return nil, err
	}
	h := &hold{feed: feed, frame: make([]byte, maxFrame)}
	err = network.EnterNamespace(ns, func() error {
		for _, f := range kernel.Families {
			fd, err := packetSocket()
			if err != nil {
				return err
			}
			h.queues = append(h.queues, fd)
			if err := queueHeld(fd, link.Attrs().Index, f); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, h.close())
	}
	return h, nil
}

// packetSocket receives nothing until it is bound. Its frames start with a virtio header, which
// preserves unfinished checksums and segmentation.
func packetSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
		return -1, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// queueHeld binds to one protocol: a socket for all would see packets before they are marked.
func queueHeld(fd, link int, f kernel.Family) error {
	const loadMark = 0xFFFFF000 + 20 // SKF_AD_OFF + SKF_AD_MARK
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: loadMark},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: kernel.HeldMark, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: maxFrame},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
	}
	return errors.Join(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, holdBytes/2), // the kernel doubles it
		unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: link, Protocol: binary.NativeEndian.Uint16(kernel.Big16(f.EtherType))}),
	)
}

// take empties the queues.
func (h *hold) take() (frames []kernel.Frame) {
	for _, queue := range h.queues {
		for {
			n, _, err := unix.Recvfrom(queue, h.frame, unix.MSG_DONTWAIT)
			if errors.Is(err, unix.EINVAL) {
				continue // the virtio header cannot describe this packet's offloads
			} else if err != nil {
				break
			}
			frames = append(frames, slices.Clone(h.frame[:n]))
		}
	}
	return frames
}

// replay takes all before it sends any: the forward holds a spared flow's frames again.
func (h *hold) replay() {
	for _, frame := range h.take() {
		h.send(frame)
	}
}

func (h *hold) close() error {
	err := unix.Close(h.fd)
	for _, queue := range h.queues {
		err = errors.Join(err, unix.Close(queue))
	}
	return err
}
