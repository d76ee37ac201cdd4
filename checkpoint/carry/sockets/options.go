package sockets

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// option is a socket option.
type option struct{ Level, Number int }

// Options that x/sys/unix has no name for.
const (
	tcpRTOMaxMs, tcpRTOMinUs, tcpDelackMaxUs = 44, 45, 46
	ipv6FlowInfo, ipv6FlowInfoSend           = 11, 33
	udpLiteSendCoverage, udpLiteRecvCoverage = 10, 11
)

// scope says of which sockets an option is a setting. Of others the kernel shows a measurement there, or
// takes no value.
type scope int

const (
	anySocket scope = iota
	// unconnected includes listeners.
	unconnected
	unused
	notStream
)

type optionGroup struct {
	level   int
	scope   scope
	numbers []int
}

// carriedOptions has every option that can be both read and set, in the order of setting, apart from those
// of buffers, addresses and filters, which CRIU needs and keeps.
var carriedOptions = []optionGroup{
	{unix.SOL_IP, anySocket, []int{
		unix.IP_TOS, unix.IP_TTL, unix.IP_OPTIONS, unix.IP_ROUTER_ALERT, unix.IP_RECVOPTS, unix.IP_RETOPTS, unix.IP_PKTINFO, unix.IP_MTU_DISCOVER,
		unix.IP_RECVERR, unix.IP_RECVTTL, unix.IP_RECVTOS, unix.IP_FREEBIND, unix.IP_PASSSEC, unix.IP_TRANSPARENT, unix.IP_RECVORIGDSTADDR,
		unix.IP_MINTTL, unix.IP_CHECKSUM, unix.IP_BIND_ADDRESS_NO_PORT, unix.IP_RECVFRAGSIZE, unix.IP_RECVERR_RFC4884, unix.IP_UNICAST_IF,
		unix.IP_LOCAL_PORT_RANGE, unix.IP_HDRINCL, unix.IP_NODEFRAG,
	}},
	{unix.SOL_IP, notStream, []int{unix.IP_MULTICAST_IF, unix.IP_MULTICAST_TTL, unix.IP_MULTICAST_LOOP, unix.IP_MULTICAST_ALL}},
	{unix.SOL_IPV6, anySocket, []int{
		unix.IPV6_2292PKTINFO, unix.IPV6_2292HOPOPTS, unix.IPV6_2292DSTOPTS, unix.IPV6_2292RTHDR, unix.IPV6_2292HOPLIMIT, unix.IPV6_CHECKSUM,
		ipv6FlowInfo, ipv6FlowInfoSend, unix.IPV6_UNICAST_HOPS, unix.IPV6_ROUTER_ALERT, unix.IPV6_ROUTER_ALERT_ISOLATE, unix.IPV6_MTU_DISCOVER,
		unix.IPV6_RECVERR, unix.IPV6_RECVERR_RFC4884, unix.IPV6_RECVPKTINFO, unix.IPV6_RECVHOPLIMIT, unix.IPV6_RECVHOPOPTS, unix.IPV6_HOPOPTS,
		unix.IPV6_RTHDRDSTOPTS, unix.IPV6_RECVRTHDR, unix.IPV6_RTHDR, unix.IPV6_RECVDSTOPTS, unix.IPV6_DSTOPTS, unix.IPV6_RECVPATHMTU,
		unix.IPV6_DONTFRAG, unix.IPV6_RECVTCLASS, unix.IPV6_TCLASS, unix.IPV6_AUTOFLOWLABEL, unix.IPV6_ADDR_PREFERENCES, unix.IPV6_MINHOPCOUNT,
		unix.IPV6_RECVORIGDSTADDR, unix.IPV6_TRANSPARENT, unix.IPV6_UNICAST_IF, unix.IPV6_RECVFRAGSIZE, unix.IPV6_FREEBIND, unix.IPV6_HDRINCL,
	}},
	{unix.SOL_IPV6, notStream, []int{unix.IPV6_MULTICAST_IF, unix.IPV6_MULTICAST_HOPS, unix.IPV6_MULTICAST_LOOP, unix.IPV6_MULTICAST_ALL}},
	{unix.SOL_TCP, anySocket, []int{
		unix.TCP_NODELAY, unix.TCP_CORK, unix.TCP_KEEPIDLE, unix.TCP_KEEPINTVL, unix.TCP_KEEPCNT, unix.TCP_SYNCNT, unix.TCP_LINGER2,
		unix.TCP_DEFER_ACCEPT, unix.TCP_WINDOW_CLAMP, unix.TCP_CONGESTION, unix.TCP_THIN_LINEAR_TIMEOUTS, unix.TCP_USER_TIMEOUT,
		unix.TCP_NOTSENT_LOWAT, unix.TCP_SAVE_SYN, unix.TCP_INQ, unix.TCP_TX_DELAY, tcpRTOMaxMs, tcpRTOMinUs, tcpDelackMaxUs,
	}},
	{unix.SOL_TCP, unconnected, []int{unix.TCP_FASTOPEN, unix.TCP_FASTOPEN_KEY, unix.TCP_FASTOPEN_NO_COOKIE, unix.TCP_MAXSEG}},
	{unix.SOL_TCP, unused, []int{unix.TCP_FASTOPEN_CONNECT}},
	{unix.SOL_UDP, anySocket, []int{
		unix.UDP_CORK, unix.UDP_ENCAP, unix.UDP_NO_CHECK6_TX, unix.UDP_NO_CHECK6_RX, unix.UDP_SEGMENT, unix.UDP_GRO, udpLiteSendCoverage, udpLiteRecvCoverage,
	}},
	{unix.SOL_NETLINK, anySocket, []int{
		unix.NETLINK_PKTINFO, unix.NETLINK_BROADCAST_ERROR, unix.NETLINK_NO_ENOBUFS, unix.NETLINK_LISTEN_ALL_NSID, unix.NETLINK_CAP_ACK,
		unix.NETLINK_EXT_ACK, unix.NETLINK_GET_STRICT_CHK,
	}},
	{unix.SOL_PACKET, anySocket, []int{
		unix.PACKET_COPY_THRESH, unix.PACKET_AUXDATA, unix.PACKET_ORIGDEV, unix.PACKET_VERSION, unix.PACKET_RESERVE, unix.PACKET_LOSS,
		unix.PACKET_VNET_HDR, unix.PACKET_VNET_HDR_SZ, unix.PACKET_TIMESTAMP, unix.PACKET_TX_HAS_OFF, unix.PACKET_QDISC_BYPASS, unix.PACKET_IGNORE_OUTGOING,
	}},
	{unix.SOL_SOCKET, unconnected, []int{unix.SO_INCOMING_CPU}},
	{unix.SOL_SOCKET, anySocket, []int{
		unix.SO_DEBUG, unix.SO_DONTROUTE, unix.SO_BROADCAST, unix.SO_KEEPALIVE, unix.SO_OOBINLINE, unix.SO_NO_CHECK, unix.SO_PRIORITY,
		unix.SO_LINGER, unix.SO_PASSCRED, unix.SO_PASSSEC, unix.SO_PASSPIDFD, unix.SO_PASSRIGHTS, unix.SO_MARK, unix.SO_RCVMARK, unix.SO_RCVPRIORITY,
		unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMPNS_OLD, unix.SO_TIMESTAMPING, unix.SO_TIMESTAMP_NEW, unix.SO_TIMESTAMPNS_NEW, unix.SO_TIMESTAMPING_NEW,
		unix.SO_RXQ_OVFL, unix.SO_WIFI_STATUS, unix.SO_PEEK_OFF, unix.SO_NOFCS, unix.SO_SELECT_ERR_QUEUE, unix.SO_BUSY_POLL, unix.SO_PREFER_BUSY_POLL,
		unix.SO_MAX_PACING_RATE, unix.SO_ZEROCOPY, unix.SO_TXTIME, unix.SO_RESERVE_MEM, unix.SO_TXREHASH, unix.SO_INQ, unix.SO_LOCK_FILTER,
	}},
}

// longestValue is that of an IPv6 extension header.
const longestValue = 2048

// get returns the part of buffer that the value fills.
func (o option) get(fd int, buffer []byte) ([]byte, error) {
	size := uint32(len(buffer))
	// It is made a hundred times for each socket and never sleeps for long, so the scheduler is not told.
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(o.Level), uintptr(o.Number), uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return nil, errno
	}
	return buffer[:min(int(size), len(buffer))], nil
}

func (o option) set(fd int, value []byte) error {
	return unix.SetsockoptString(fd, o.Level, o.Number, string(value))
}
