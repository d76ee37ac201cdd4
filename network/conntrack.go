package network

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const (
	ctNew    = unix.NFNL_SUBSYS_CTNETLINK << 8
	ctGet    = ctNew + 1
	ctDelete = ctNew + 2

	ctaNATSource      = 6
	ctaNATDestination = 13

	statusSeenReply    = 1 << 1
	statusAssured      = 1 << 2
	statusConfirmed    = 1 << 3
	statusTranslated   = 1<<4 | 1<<5
	statusFixedTimeout = 1 << 10
)

// entry is a conntrack entry. Where reply is not the reverse of original, the kernel turns each
// into the reverse of the other. It does the same for ICMP errors, and gives a new flow that would
// clash with either another port.
type entry struct {
	original, reply Tuple
	status, mark    uint32
	timeout         time.Duration
	// ended makes it that of a TCP connection which is over. Stray segments still match it. A SYN
	// from either side removes it, and is then judged as any new connection is.
	ended bool
}

// joining returns an entry for a flow in full swing. Its first tuple is that of the side that opened it.
func joining(original, reply Tuple, timeout time.Duration) entry {
	return entry{original: original, reply: reply, status: statusSeenReply | statusAssured | statusConfirmed, timeout: timeout}
}

func (e entry) reversed() entry {
	e.original, e.reply = e.reply, e.original
	return e
}

// opposite returns what comes back in answer to t. A nil entry translates nothing.
func (e *entry) opposite(t Tuple) Tuple {
	switch {
	case e == nil:
		return t.Reverse()
	case e.original == t:
		return e.reply
	}
	return e.original
}

// conntrack is the connection tracking table of one namespace.
type conntrack struct{ *batcher }

func ctRequest(kind, flags uint16, t Tuple, attributes ...[]byte) request {
	return request{kind, flags, slices.Concat([]byte{t.family().proto, 0, 0, 0}, encodeTuple(nl.CTA_TUPLE_ORIG, t), slices.Concat(attributes...))}
}

func encodeTuple(kind uint16, t Tuple) []byte {
	src, dst := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if t.Src.Addr().Is6() {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	return nested(kind,
		nested(nl.CTA_TUPLE_IP, attribute(src, t.Src.Addr().AsSlice()), attribute(dst, t.Dst.Addr().AsSlice())),
		nested(nl.CTA_TUPLE_PROTO, attribute(nl.CTA_PROTO_NUM, []byte{t.Protocol.number()}),
			attribute(nl.CTA_PROTO_SRC_PORT, big16(t.Src.Port())), attribute(nl.CTA_PROTO_DST_PORT, big16(t.Dst.Port()))))
}

func encodeNAT(kind uint16, to netip.AddrPort) []byte {
	const minIPv4, minIPv6, ports, minPort = 1, 4, 3, 1 // CTA_NAT_*, CTA_PROTONAT_PORT_MIN
	addr := uint16(minIPv4)
	if to.Addr().Is6() {
		addr = minIPv6
	}
	return nested(kind, attribute(addr, to.Addr().AsSlice()), nested(ports, attribute(minPort, big16(to.Port()))))
}

func encodeTimeout(timeout time.Duration) []byte {
	return attribute(nl.CTA_TIMEOUT, big32(uint32(timeout.Seconds())))
}

// The states of connections whose handshake conntrack has not seen.
var (
	midStream   = encodeTCPState(nl.TCP_CONNTRACK_ESTABLISHED, 0)
	afterTheEnd = encodeTCPState(nl.TCP_CONNTRACK_TIME_WAIT, 0x04) // IP_CT_TCP_FLAG_CLOSE_INIT
)

// encodeTCPState gives the largest window scale, with which conntrack still follows the sequence
// numbers, by which it judges a reset.
func encodeTCPState(state, flags byte) []byte {
	const scale = 14
	flags |= 0x01 | 0x02 | 0x08 // IP_CT_TCP_FLAG_WINDOW_SCALE, _SACK_PERM and _BE_LIBERAL
	return nested(nl.CTA_PROTOINFO, nested(nl.CTA_PROTOINFO_TCP,
		attribute(nl.CTA_PROTOINFO_TCP_STATE, []byte{state}),
		attribute(nl.CTA_PROTOINFO_TCP_WSCALE_ORIGINAL, []byte{scale}), attribute(nl.CTA_PROTOINFO_TCP_WSCALE_REPLY, []byte{scale}),
		attribute(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, []byte{flags, flags}), attribute(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, []byte{flags, flags})))
}

func (e entry) create() request {
	attributes := [][]byte{
		encodeTuple(nl.CTA_TUPLE_REPLY, e.original.Reverse()), encodeTimeout(e.timeout),
		attribute(nl.CTA_STATUS, big32(e.status)), attribute(nl.CTA_MARK, big32(e.mark)),
	}
	if e.reply != e.original.Reverse() {
		attributes = append(attributes, encodeNAT(ctaNATDestination, e.reply.Src), encodeNAT(ctaNATSource, e.reply.Dst))
	}
	if e.ended {
		attributes = append(attributes, afterTheEnd)
	} else if e.original.Protocol == TCP {
		attributes = append(attributes, midStream)
	}
	return ctRequest(ctNew, unix.NLM_F_CREATE|unix.NLM_F_EXCL, e.original, attributes...)
}

// decodeEntry returns nil for other protocols than TCP and UDP, and for other zones than the default.
func decodeEntry(message []byte) *entry {
	src, dst := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if message[0] == unix.AF_INET6 {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	data := message[4:]
	protocol, known := protocols[find(data, nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM)[0]]
	if !known || find(data, nl.CTA_ZONE) != nil {
		return nil
	}
	tuple := func(kind uint16) Tuple {
		addrs, ports := find(data, kind, nl.CTA_TUPLE_IP), find(data, kind, nl.CTA_TUPLE_PROTO)
		return Tuple{protocol, endpoint(find(addrs, src), find(ports, nl.CTA_PROTO_SRC_PORT)), endpoint(find(addrs, dst), find(ports, nl.CTA_PROTO_DST_PORT))}
	}
	number := func(kind uint16) uint32 {
		if value := find(data, kind); value != nil {
			return binary.BigEndian.Uint32(value)
		}
		return 0
	}
	return &entry{tuple(nl.CTA_TUPLE_ORIG), tuple(nl.CTA_TUPLE_REPLY), number(nl.CTA_STATUS), number(nl.CTA_MARK), time.Duration(number(nl.CTA_TIMEOUT)) * time.Second, false}
}

// get returns for each tuple the entry that has it, in either direction, or nil.
func (c conntrack) get(tuples []Tuple) ([]*entry, error) {
	answers, err := c.do(collect(tuples, func(t Tuple) request { return ctRequest(ctGet, 0, t) }))
	entries := make([]*entry, len(tuples))
	for i, a := range answers {
		if len(a.messages) > 0 {
			entries[i] = decodeEntry(a.messages[0])
		} else if !errors.Is(a.err, unix.ENOENT) {
			return nil, fmt.Errorf("look up %s in conntrack: %w", tuples[i], a.err)
		}
	}
	return entries, err
}

// list walks a hash table that all namespaces share, which takes milliseconds at the least.
func (c conntrack) list() ([]entry, error) {
	answers, err := c.do([]request{{ctGet, unix.NLM_F_DUMP, make([]byte, 4)}})
	if err != nil {
		return nil, err
	}
	var entries []entry
	for _, message := range answers[0].messages {
		if e := decodeEntry(message); e != nil {
			entries = append(entries, *e)
		}
	}
	return entries, answers[0].err
}

// remove deletes the entries that have the tuples, if any do.
func (c conntrack) remove(tuples []Tuple) error {
	_, err := c.do(collect(tuples, func(t Tuple) request { return ctRequest(ctDelete, 0, t) }))
	return err
}

// put creates the entries, in place of any that have one of their tuples.
func (c conntrack) put(entries []entry) error {
	// A packet that comes between the deletion and the creation makes an entry of its own.
	const tries = 10
	for try := 1; len(entries) > 0; try++ {
		var requests []request
		for _, e := range entries {
			create := e.create()
			requests = append(requests, ctRequest(ctDelete, 0, e.reply), ctRequest(ctDelete, 0, e.original), create)
		}
		answers, err := c.do(requests)
		if err != nil {
			return err
		}
		var again []entry
		for i, e := range entries {
			if err := answers[3*i+2].err; errors.Is(err, unix.EEXIST) && try < tries {
				again = append(again, e)
			} else if err != nil {
				return fmt.Errorf("add %s to conntrack: %w", e.original, err)
			}
		}
		entries = again
	}
	return nil
}
