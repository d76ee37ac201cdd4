package setup

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// expressions yields those of a rule, by the kernel's names. Those of iptables-nft's extensions are "match" and "target".
func expressions(rule []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for _, e := range kernel.Attributes(kernel.Find(rule, unix.NFTA_RULE_EXPRESSIONS)) {
			if !yield(kernel.Text(kernel.Find(e, unix.NFTA_EXPR_NAME)), kernel.Find(e, unix.NFTA_EXPR_DATA)) {
				return
			}
		}
	}
}

func field(expression []byte, kind uint16) uint32 {
	return kernel.Number(binary.BigEndian, kernel.Find(expression, kind))
}

func clearCounters(counters []byte) {
	for _, value := range kernel.Attributes(counters) {
		clear(value)
	}
}

// asInput makes a rule that the kernel has listed into one that it accepts.
func asInput(rule []byte) []byte {
	var list, protocol []byte
	loadsProtocol := false
	for name, data := range expressions(rule) {
		// The kernel lists these attributes always, and rejects them where they do not apply.
		unset := map[string]uint16{"dynset": unix.NFTA_DYNSET_TIMEOUT, "exthdr": unix.NFTA_EXTHDR_FLAGS}
		if kind, ok := unset[name]; ok && len(bytes.Trim(kernel.Find(data, kind), "\x00")) == 0 {
			data = kernel.Only(data, kernel.Except(kind))
		}
		if name == "counter" {
			data = nil
		}
		// An extension of iptables must be told the rule's protocol, which the kernel does not keep.
		if value := kernel.Find(data, unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE); name == "cmp" && loadsProtocol && len(value) == 1 {
			inverted := map[bool]uint32{true: unix.NFT_RULE_COMPAT_F_INV}[field(data, unix.NFTA_CMP_OP) == unix.NFT_CMP_NEQ]
			protocol = kernel.Nested(unix.NFTA_RULE_COMPAT,
				kernel.Attribute(unix.NFTA_RULE_COMPAT_PROTO, kernel.Big32(uint32(value[0]))), kernel.Attribute(unix.NFTA_RULE_COMPAT_FLAGS, kernel.Big32(inverted)))
		}
		const ipv4ProtocolOffset = 9
		loadsProtocol = name == "meta" && field(data, unix.NFTA_META_KEY) == unix.NFT_META_L4PROTO ||
			name == "payload" && field(data, unix.NFTA_PAYLOAD_BASE) == unix.NFT_PAYLOAD_NETWORK_HEADER && field(data, unix.NFTA_PAYLOAD_OFFSET) == ipv4ProtocolOffset
		list = append(list, kernel.Nested(unix.NFTA_LIST_ELEM, kernel.Attribute(unix.NFTA_EXPR_NAME, []byte(name+"\x00")), kernel.Nested(unix.NFTA_EXPR_DATA, data))...)
	}
	return slices.Concat(kernel.Only(rule, kernel.Except(unix.NFTA_RULE_EXPRESSIONS)), kernel.Nested(unix.NFTA_RULE_EXPRESSIONS, list), protocol)
}

// extension is a match or target of iptables, in either of its back ends.
type extension struct {
	name string
	info []byte
}

func extensionOf(expression []byte) extension {
	return extension{kernel.Text(kernel.Find(expression, unix.NFTA_MATCH_NAME)), kernel.Find(expression, unix.NFTA_MATCH_INFO)}
}

func (r renumbering) extension(e extension) {
	if slices.Contains([]string{"conntrack", "DNAT", "SNAT", "NETMAP", "TPROXY", "TEE"}, e.name) {
		r.addresses(e.info)
	}
}

// tied says what an extension or expression of that name refers to that stays behind, if anything.
var tied = map[string]string{
	"cgroup": "matches a cgroup", "set": "uses an ipset", "SET": "uses an ipset", "bpf": "runs a BPF program",
	"NFQUEUE": "queues packets to a process", "queue": "queues packets to a process", "flow_offload": "uses a flowtable",
}

func (t nftTable) unportable() (found []string) {
	if field(t.Table, unix.NFTA_TABLE_FLAGS)&nftTableOwned != 0 {
		found = append(found, fmt.Sprintf("%s, which belongs to a process's socket", t))
	}
	for _, rule := range t.Rules {
		for name, data := range expressions(rule) {
			const nftaSocketKey, socketCgroup = 1, 3
			switch {
			case name == "match", name == "target":
				name = extensionOf(data).name
			case name == "socket" && field(data, nftaSocketKey) == socketCgroup:
				name = "cgroup"
			}
			if why, ok := tied[name]; ok {
				found = append(found, fmt.Sprintf("a rule in %s that %s", t, why))
			}
		}
	}
	return found
}

// table edits a table in place.
func (r renumbering) table(t nftTable) {
	linkSets := map[string]bool{}
	for _, rule := range t.Rules {
		loadsLink := false
		for name, data := range expressions(rule) {
			switch name {
			case "cmp":
				// The bound of a range is no mention of the pod.
				if value := kernel.Find(data, unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE); loadsLink {
					r.link(value)
				} else if field(data, unix.NFTA_CMP_OP) <= unix.NFT_CMP_NEQ {
					r.addresses(value)
				}
			case "lookup":
				linkSets[kernel.Text(kernel.Find(data, unix.NFTA_LOOKUP_SET))] = loadsLink
			case "immediate":
				r.addresses(kernel.Find(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE))
			case "match", "target":
				r.extension(extensionOf(data))
			}
			key := field(data, unix.NFTA_META_KEY)
			loadsLink = name == "meta" && (key == unix.NFT_META_IIF || key == unix.NFT_META_OIF)
		}
	}
	for _, s := range t.Sets {
		r.set(s, linkSets[kernel.Text(kernel.Find(s.Set, unix.NFTA_SET_NAME))])
	}
}

func (r renumbering) set(s nftSet, ofLinks bool) {
	intervals := field(s.Set, unix.NFTA_SET_FLAGS)&unix.NFT_SET_INTERVAL != 0
	for i, element := range s.Elements {
		key, last := elementKey(element), kernel.Find(element, nftaElementKeyEnd, unix.NFTA_DATA_VALUE)
		r.addresses(kernel.Find(element, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE))
		switch {
		case ofLinks:
			r.link(key)
		case !intervals || last != nil:
			r.addresses(key)
			r.addresses(last)
		case endsInterval(element) == 0 && i+1 < len(s.Elements):
			// One address is the interval up to the next.
			if end := elementKey(s.Elements[i+1]); bytes.Equal(nextAddress(key), end) {
				r.addresses(key)
				copy(end, nextAddress(key))
			}
		}
	}
	s.sort()
}

func nextAddress(key []byte) []byte {
	addr, _ := netip.AddrFromSlice(key)
	return addr.Next().AsSlice()
}
