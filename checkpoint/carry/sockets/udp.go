package sockets

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/reach"
)

// udpQueue is what is unread on a UDP socket. CRIU drops it.
type udpQueue struct {
	At        proc.Descriptor
	Datagrams []udpDatagram
}

type udpDatagram struct {
	Sender netip.AddrPort
	Data   []byte
	// Fields are those of its IP header that the program has asked to be told.
	Fields []headerField
}

// headerField is a control message that means the same when it is sent.
type headerField struct {
	Option option
	Value  []byte
}

var headerFields = []option{{unix.SOL_IP, unix.IP_TOS}, {unix.SOL_IP, unix.IP_TTL}, {unix.SOL_IPV6, unix.IPV6_TCLASS}, {unix.SOL_IPV6, unix.IPV6_HOPLIMIT}}

func (n *Notes) readUDPQueues(c reach.Container, held *reach.Holdings) error {
	for _, d := range held.UDP {
		// A group's datagram cannot be addressed to one of its members.
		if slices.ContainsFunc(n.Sockets, func(state socketState) bool { return state.At == d && len(state.Groups) > 0 }) {
			continue
		}
		err := c.Borrow(d, func(fd int) error {
			datagrams, err := peekUDP(fd)
			if len(datagrams) > 0 {
				n.UDPQueues = append(n.UDPQueues, udpQueue{d, datagrams})
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("read unread datagrams: %w", err)
		}
	}
	return nil
}

func peekUDP(fd int) (datagrams []udpDatagram, err error) {
	if reach.Readiness(fd)&unix.POLLIN == 0 {
		return nil, nil
	}
	own, err := unix.Getsockname(fd)
	if err != nil || !isUnicast(addrPortOf(own).Addr()) && !addrPortOf(own).Addr().IsUnspecified() {
		return nil, err
	}
	err = peekingFromTheStart(fd, func() error {
		buffer, control := make([]byte, 1<<16), make([]byte, 1<<10)
		// An error that is pending comes first, and once.
		for mayFail := reach.Readiness(fd)&unix.POLLERR != 0; ; mayFail = false {
			size, used, _, from, err := unix.Recvmsg(fd, buffer, control, unix.MSG_PEEK|unix.MSG_DONTWAIT)
			switch sender := addrPortOf(from); {
			case errors.Is(err, unix.EAGAIN):
				return nil
			case err != nil && !mayFail:
				return err
			case isUnicast(sender.Addr()):
				datagrams = append(datagrams, datagramsOf(sender, slices.Clone(buffer[:size]), slices.Clone(control[:used]))...)
			}
		}
	})
	return datagrams, err
}

// isUnicast leaves out link-local addresses of IPv6, whose link is not the target's.
func isUnicast(a netip.Addr) bool {
	return a.IsGlobalUnicast() || a.IsLoopback() || a.Is4() && a.IsLinkLocalUnicast()
}

// datagramsOf takes apart what UDP_GRO has joined.
func datagramsOf(sender netip.AddrPort, data, control []byte) (datagrams []udpDatagram) {
	whole, size := udpDatagram{Sender: sender, Data: data}, len(data)
	parts, _ := unix.ParseSocketControlMessage(control) // The kernel wrote them.
	for _, part := range parts {
		switch kind := (option{int(part.Header.Level), int(part.Header.Type)}); {
		case kind == option{unix.SOL_UDP, unix.UDP_GRO}:
			size = int(binary.NativeEndian.Uint32(part.Data))
		case slices.Contains(headerFields, kind):
			whole.Fields = append(whole.Fields, headerField{kind, part.Data})
		}
	}
	if size == len(data) {
		return []udpDatagram{whole}
	}
	for piece := range slices.Chunk(data, size) {
		datagrams = append(datagrams, udpDatagram{sender, piece, whole.Fields})
	}
	return datagrams
}

func addrPortOf(address unix.Sockaddr) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// requeueUDP sends each datagram to its socket again, in its sender's name.
func requeueUDP(c reach.Container, queues []udpQueue) error {
	sender := forger{}
	defer sender.close()
	for _, q := range queues {
		if err := c.Borrow(q.At, func(fd int) error { return q.refill(fd, sender) }); err != nil {
			return fmt.Errorf("queue unread datagrams: %w", err)
		}
	}
	return nil
}

// refill lifts the socket's limit meanwhile, since this kernel may count more for the same datagrams.
func (q udpQueue) refill(fd int, sender forger) (err error) {
	own, nameErr := unix.Getsockname(fd)
	limit, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err := errors.Join(err, nameErr); err != nil {
		return err
	}
	if locks, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK); err == nil {
		defer func() { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, locks) }() // It could be read.
	}
	defer func() { err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, limit/2)) }()
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, unlimitedBuffer)
	for _, d := range q.Datagrams {
		if err == nil {
			err = sender.send(d, addrPortOf(own))
		}
	}
	return err
}
