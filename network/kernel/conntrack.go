package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const (
	ctNew    = unix.NFNL_SUBSYS_CTNETLINK << 8
	ctGet    = ctNew + 1
	ctDelete = ctNew + 2

	ctaNATSource      = 6
	ctaNATDestination = 13

	StatusSeenReply    = 1 << 1
	statusAssured      = 1 << 2
	statusConfirmed    = 1 << 3
	StatusTranslated   = 1<<4 | 1<<5
	StatusFixedTimeout = 1 << 10
)

// Entry is a conntrack entry. Where reply is not the reverse of original, the kernel turns each
// into the reverse of the other. It does the same for ICMP errors, and gives a new flow that would
// clash with either another port.
type Entry struct {
	Original, Reply network.Tuple
	Status, Mark    uint32
	Timeout         time.Duration
	// Ended makes it that of a TCP connection which is over. Stray segments still match it. A SYN
	// from either side removes it, and is then judged as any new connection is.
	Ended bool
}

// Joining returns an entry for a flow in full swing. Its first tuple is that of the side that opened it.
func Joining(original, reply network.Tuple, timeout time.Duration) Entry {
	return Entry{Original: original, Reply: reply, Status: StatusSeenReply | statusAssured | statusConfirmed, Timeout: timeout}
}

// Reversed is the entry as if the other end had opened the flow.
func (e Entry) Reversed() Entry {
	e.Original, e.Reply = e.Reply, e.Original
	return e
}

// Opposite returns what comes back in answer to t. A nil entry translates nothing.
func (e *Entry) Opposite(t network.Tuple) network.Tuple {
	switch {
	case e == nil:
		return t.Reverse()
	case e.Original == t:
		return e.Reply
	}
	return e.Original
}

func ctRequest(kind, flags uint16, t network.Tuple, attributes ...netlink.Attribute) Request {
	return Request{kind, flags, slices.Concat([]byte{TupleFamily(t).Proto, 0, 0, 0}, encode(encodeTuple(nl.CTA_TUPLE_ORIG, t)), encode(attributes...))}
}

func encodeTuple(kind uint16, t network.Tuple) netlink.Attribute {
	src, dst := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if t.Src.Addr().Is6() {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	return branch(kind,
		branch(nl.CTA_TUPLE_IP, leaf(src, t.Src.Addr().AsSlice()), leaf(dst, t.Dst.Addr().AsSlice())),
		branch(nl.CTA_TUPLE_PROTO, leaf(nl.CTA_PROTO_NUM, []byte{protocolNumber(t.Protocol)}),
			leaf(nl.CTA_PROTO_SRC_PORT, Big16(t.Src.Port())), leaf(nl.CTA_PROTO_DST_PORT, Big16(t.Dst.Port()))))
}

func encodeNAT(kind uint16, to netip.AddrPort) netlink.Attribute {
	const minIPv4, minIPv6, ports, minPort = 1, 4, 3, 1 // CTA_NAT_*, CTA_PROTONAT_PORT_MIN
	addr := uint16(minIPv4)
	if to.Addr().Is6() {
		addr = minIPv6
	}
	return branch(kind, leaf(addr, to.Addr().AsSlice()), branch(ports, leaf(minPort, Big16(to.Port()))))
}

// The states of connections whose handshake conntrack has not seen.
var (
	midStream   = encodeTCPState(nl.TCP_CONNTRACK_ESTABLISHED, 0)
	afterTheEnd = encodeTCPState(nl.TCP_CONNTRACK_TIME_WAIT, 0x04) // IP_CT_TCP_FLAG_CLOSE_INIT
)

// encodeTCPState gives the largest window scale, with which conntrack still follows the sequence
// numbers, by which it judges a reset.
func encodeTCPState(state, flags byte) netlink.Attribute {
	const scale = 14
	flags |= 0x01 | 0x02 | 0x08 // IP_CT_TCP_FLAG_WINDOW_SCALE, _SACK_PERM and _BE_LIBERAL
	return branch(nl.CTA_PROTOINFO, branch(nl.CTA_PROTOINFO_TCP,
		leaf(nl.CTA_PROTOINFO_TCP_STATE, []byte{state}),
		leaf(nl.CTA_PROTOINFO_TCP_WSCALE_ORIGINAL, []byte{scale}), leaf(nl.CTA_PROTOINFO_TCP_WSCALE_REPLY, []byte{scale}),
		leaf(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, []byte{flags, flags}), leaf(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, []byte{flags, flags})))
}

func (e Entry) create() Request {
	attributes := []netlink.Attribute{
		encodeTuple(nl.CTA_TUPLE_REPLY, e.Original.Reverse()), leaf(nl.CTA_TIMEOUT, Big32(uint32(e.Timeout.Seconds()))),
		leaf(nl.CTA_STATUS, Big32(e.Status)), leaf(nl.CTA_MARK, Big32(e.Mark)),
	}
	if e.Reply != e.Original.Reverse() {
		attributes = append(attributes, encodeNAT(ctaNATDestination, e.Reply.Src), encodeNAT(ctaNATSource, e.Reply.Dst))
	}
	if e.Ended {
		attributes = append(attributes, afterTheEnd)
	} else if e.Original.Protocol == network.TCP {
		attributes = append(attributes, midStream)
	}
	return ctRequest(ctNew, unix.NLM_F_CREATE|unix.NLM_F_EXCL, e.Original, attributes...)
}

// decodeEntry returns nil for other protocols than TCP and UDP, and for other zones than the default.
func decodeEntry(message []byte) *Entry {
	src, dst := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if message[0] == unix.AF_INET6 {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	data := message[4:]
	protocol, known := protocols[Find(data, nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM)[0]]
	if !known || Find(data, nl.CTA_ZONE) != nil {
		return nil
	}
	tuple := func(kind uint16) network.Tuple {
		addrs, ports := Find(data, kind, nl.CTA_TUPLE_IP), Find(data, kind, nl.CTA_TUPLE_PROTO)
		return network.Tuple{Protocol: protocol, Src: Endpoint(Find(addrs, src), Find(ports, nl.CTA_PROTO_SRC_PORT)), Dst: Endpoint(Find(addrs, dst), Find(ports, nl.CTA_PROTO_DST_PORT))}
	}
	number := func(kind uint16) uint32 { return Number(binary.BigEndian, Find(data, kind)) }
	return &Entry{tuple(nl.CTA_TUPLE_ORIG), tuple(nl.CTA_TUPLE_REPLY), number(nl.CTA_STATUS), number(nl.CTA_MARK), time.Duration(number(nl.CTA_TIMEOUT)) * time.Second, false}
}

// GetEntries returns for each tuple the entry that has it, in either direction, or nil.
func GetEntries(tuples []network.Tuple) ([]*Entry, error) {
	answers, err := Do(unix.NETLINK_NETFILTER, Collect(tuples, func(t network.Tuple) Request { return ctRequest(ctGet, 0, t) }))
	entries := make([]*Entry, len(tuples))
	for i, a := range answers {
		if len(a.Messages) > 0 {
			entries[i] = decodeEntry(a.Messages[0])
		} else if !errors.Is(a.Err, unix.ENOENT) {
			return nil, fmt.Errorf("look up %s in conntrack: %w", tuples[i], a.Err)
		}
	}
	return entries, err
}

// ListEntries walks a hash table that all namespaces share, which takes milliseconds at the least.
func ListEntries() ([]Entry, error) {
	messages, err := Dump(unix.NETLINK_NETFILTER, Request{Kind: ctGet, Data: make([]byte, 4)})
	var entries []Entry
	for _, message := range messages {
		if e := decodeEntry(message); e != nil {
			entries = append(entries, *e)
		}
	}
	return entries, err
}

// RemoveEntries deletes those that have the tuples, if any do.
func RemoveEntries(tuples []network.Tuple) error {
	_, err := Do(unix.NETLINK_NETFILTER, Collect(tuples, func(t network.Tuple) Request { return ctRequest(ctDelete, 0, t) }))
	return err
}

// PutEntries creates them, in place of any that have one of their tuples.
func PutEntries(entries []Entry) error {
	// A packet that comes between the deletion and the creation makes an entry of its own.
	const tries = 10
	for try := 1; len(entries) > 0; try++ {
		// Most are in nobody's place, so the first try deletes nothing.
		var requests []Request
		for _, e := range entries {
			if try > 1 {
				requests = append(requests, ctRequest(ctDelete, 0, e.Reply), ctRequest(ctDelete, 0, e.Original))
			}
			requests = append(requests, e.create())
		}
		each := len(requests) / len(entries)
		answers, err := Do(unix.NETLINK_NETFILTER, requests)
		if err != nil {
			return err
		}
		var again []Entry
		for i, e := range entries {
			if err := answers[each*(i+1)-1].Err; errors.Is(err, unix.EEXIST) && try < tries {
				again = append(again, e)
			} else if err != nil {
				return fmt.Errorf("add %s to conntrack: %w", e.Original, err)
			}
		}
		entries = again
	}
	return nil
}
