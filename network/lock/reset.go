package lock

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

const (
	// challengeWait exceeds the 500 ms that Linux leaves between two challenge ACKs of one socket.
	challengeWait   = 600 * time.Millisecond
	challengeRounds = 2
)

// ResetForwarded ends the TCP forward ahead of the sandbox's teardown. Both ends of each
// connection through it get a reset, and new ones are refused. It succeeds if the pod does not
// forward or its namespace is gone. A replacement that does not answer costs 1.2 s for each
// address, and an error.
//
// A reset needs the connection's sequence numbers, which only the ends know. So the replacement
// is sent a SYN on each connection, and must answer with an ACK that holds them (RFC 5961). The
// kernel resets the replacement in return, and the numbers make the client's reset.
func ResetForwarded(pod network.Pod) error {
	err := pod.Enter(func() error {
		outfit, err := address.Worn(pod.Addrs)
		if err != nil {
			return err
		}
		return kernel.WithNftables(func(conn *nftables.Conn) error { return resetForwarded(conn, outfit.Inside(pod).Addrs) })
	})
	if network.IgnoreGone(err) != nil {
		return fmt.Errorf("reset forwarded connections: %w", err)
	}
	return nil
}

func resetForwarded(conn *nftables.Conn, addrs []netip.Addr) error {
	if locked, err := kernel.HasTable(conn, lockTable); !locked || err != nil {
		return err
	}
	if forwarding, err := conn.GetSetElements(stageForwarding.set()); err != nil || len(forwarding) == 0 {
		return err
	}
	// Listen first: a busy replacement is reset by its next segment, and answers nothing after that.
	var sockets []rawTCP
	for _, addr := range addrs {
		s, err := listenRawTCP(addr)
		if err != nil {
			return err
		}
		defer func() { _ = s.conn.Close() }()
		sockets = append(sockets, s)
	}
	if err := errors.Join(stageClosing.begin(conn), conn.Flush()); err != nil {
		return err
	}
	var errs []error
	for _, s := range sockets {
		errs = append(errs, s.resetFlows())
	}
	return errors.Join(errs...)
}

// leg is one half of a forwarded connection, seen from the old address.
type leg struct {
	port   uint16
	remote netip.AddrPort
}

// forwardedFlows maps the replacement's leg of each open connection through addr to the client's.
func forwardedFlows(addr netip.Addr) (map[leg]leg, error) {
	entries, err := netlink.ConntrackTableList(netlink.ConntrackTable, netlink.InetFamily(kernel.FamilyOf(addr).Proto))
	if err != nil {
		return nil, fmt.Errorf("list tracked connections: %w", err)
	}
	flows := map[leg]leg{}
	for _, e := range entries {
		if e.Forward.Protocol != unix.IPPROTO_TCP || kernel.ToAddr(e.Forward.DstIP) != addr || e.Zone != kernel.ForwardZone {
			continue
		}
		if tcp, ok := e.ProtoInfo.(*netlink.ProtoInfoTCP); ok && (tcp.State == nl.TCP_CONNTRACK_TIME_WAIT || tcp.State == nl.TCP_CONNTRACK_CLOSE) {
			continue
		}
		server := leg{e.Reverse.DstPort, netip.AddrPortFrom(kernel.ToAddr(e.Reverse.SrcIP), e.Reverse.SrcPort)}
		flows[server] = leg{e.Forward.DstPort, netip.AddrPortFrom(kernel.ToAddr(e.Forward.SrcIP), e.Forward.SrcPort)}
	}
	return flows, nil
}

// rawTCP sends and sees bare TCP segments at one local address.
type rawTCP struct {
	addr netip.Addr
	conn *net.IPConn
}

func listenRawTCP(addr netip.Addr) (rawTCP, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		failed := raw.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, kernel.RepairMark),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20))
		})
		return errors.Join(failed, err)
	}}
	listener, err := config.ListenPacket(context.Background(), "ip:6", addr.String())
	conn, _ := listener.(*net.IPConn)
	return rawTCP{addr, conn}, err
}

func (s rawTCP) resetFlows() error {
	flows, err := forwardedFlows(s.addr)
	if err != nil {
		return err
	}
	var sendErr error
	for round := 0; round < challengeRounds && len(flows) > 0; round++ {
		for server := range flows {
			sendErr = cmp.Or(sendErr, s.send(server, kernel.FlagSYN, 0, 0))
		}
		if err := s.relayResets(flows); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
	if len(flows) > 0 {
		return errors.Join(fmt.Errorf("the replacement did not answer for %d connections through %s", len(flows), s.addr), sendErr)
	}
	return nil
}

// relayResets resets the client of each flow on which the replacement speaks, and deletes the flow.
func (s rawTCP) relayResets(flows map[leg]leg) error {
	if err := s.conn.SetReadDeadline(time.Now().Add(challengeWait)); err != nil {
		return err
	}
	segment := make([]byte, 128) // the headers suffice
	for len(flows) > 0 {
		n, from, err := s.conn.ReadFromIP(segment)
		if err != nil {
			return err
		}
		be := binary.BigEndian
		server := leg{be.Uint16(segment[2:]), netip.AddrPortFrom(kernel.ToAddr(from.IP), be.Uint16(segment))}
		if client, ok := flows[server]; ok && n >= kernel.TCPHeaderSize {
			// An unreachable client must not keep the others waiting.
			_ = s.send(client, kernel.FlagRST|kernel.FlagACK, be.Uint32(segment[4:]), be.Uint32(segment[8:]))
			delete(flows, server)
		}
	}
	return nil
}

func (s rawTCP) send(to leg, flags byte, seq, ack uint32) error {
	header := kernel.Segment{Tuple: network.Tuple{Protocol: network.TCP, Src: netip.AddrPortFrom(s.addr, to.port), Dst: to.remote}, Seq: seq, Ack: ack, Flags: flags}.Header()
	_, err := s.conn.WriteToIP(header, &net.IPAddr{IP: to.remote.Addr().AsSlice()})
	return err
}
