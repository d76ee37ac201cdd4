package setup

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network/kernel"
)

// From linux/netfilter/nf_tables.h.
const (
	nftaTableUserdata = 6
	nftaChainFlags    = 10
	nftaChainUserdata = 12
	nftaSetHandle     = 16
	nftaSetExpression = 18 // the last attribute that the kernel takes back
	nftaElementKeyEnd = 10
	nftaObjUserdata   = 8

	nftTableOwned   = 1 << 1
	nftChainBinding = 1 << 2

	// nftaTable is the attribute by which every kind of object names its table.
	nftaTable = 1
	// elementBytesAtOnce keeps a list of elements within one attribute.
	elementBytesAtOnce = 32 << 10
)

// nftTable is an nftables table, as the attributes of the messages that make it. The kernel's own form also
// holds the rules of iptables-nft, which nft's text does not.
type nftTable struct {
	Family  byte     `json:"family"`
	Table   []byte   `json:"table"`
	Chains  [][]byte `json:"chains,omitempty"`
	Objects [][]byte `json:"objects,omitempty"`
	Sets    []nftSet `json:"sets,omitempty"`
	Rules   [][]byte `json:"rules,omitempty"`
}

type nftSet struct {
	Set      []byte   `json:"set"`
	Elements [][]byte `json:"elements,omitempty"`
}

func (t nftTable) name() string { return kernel.Text(kernel.Find(t.Table, nftaTable)) }

func (t nftTable) String() string { return fmt.Sprintf("the nftables table %q", t.name()) }

func (t nftTable) request(kind, flags uint16, attributes ...[]byte) kernel.Request {
	return kernel.Request{Kind: unix.NFNL_SUBSYS_NFTABLES<<8 | kind, Flags: flags, Data: slices.Concat([]byte{t.Family, 0, 0, 0}, slices.Concat(attributes...))}
}

func (t nftTable) naming() []byte {
	return kernel.Attribute(nftaTable, kernel.Find(t.Table, nftaTable))
}

// list returns some attributes of the table's objects of one kind.
func (t nftTable) list(conn kernel.Conn, kind uint16, keep func(uint16) bool, filter ...[]byte) (found [][]byte, err error) {
	messages, err := conn.Dump(t.request(kind, 0, t.naming(), slices.Concat(filter...)))
	for _, m := range messages {
		if m[0] == t.Family && kernel.Text(kernel.Find(m[4:], nftaTable)) == t.name() {
			found = append(found, kernel.Only(m[4:], keep))
		}
	}
	return found, err
}

// readRuleset reads the tables of a namespace, but for Drover's. Counters are zero.
func readRuleset(conn kernel.Conn) (tables []nftTable, err error) {
	messages, err := conn.Dump(nftTable{}.request(unix.NFT_MSG_GETTABLE, 0))
	if err != nil {
		return nil, err
	}
	for _, m := range messages {
		t := nftTable{Family: m[0], Table: kernel.Only(m[4:], kernel.Among(unix.NFTA_TABLE_NAME, unix.NFTA_TABLE_FLAGS, nftaTableUserdata))}
		if strings.HasPrefix(t.name(), ownTablePrefix) {
			continue
		}
		if err := t.read(conn); err != nil {
			return nil, fmt.Errorf("read %s: %w", t, err)
		}
		tables = append(tables, t)
	}
	return tables, nil
}

func (t *nftTable) read(conn kernel.Conn) error {
	var errs [4]error
	t.Chains, errs[0] = t.list(conn, unix.NFT_MSG_GETCHAIN, kernel.Among(nftaTable, unix.NFTA_CHAIN_NAME, unix.NFTA_CHAIN_HOOK,
		unix.NFTA_CHAIN_POLICY, unix.NFTA_CHAIN_TYPE, unix.NFTA_CHAIN_COUNTERS, nftaChainFlags, nftaChainUserdata))
	t.Objects, errs[1] = t.list(conn, unix.NFT_MSG_GETOBJ, kernel.Among(nftaTable, unix.NFTA_OBJ_NAME, unix.NFTA_OBJ_TYPE, unix.NFTA_OBJ_DATA, nftaObjUserdata))
	t.Rules, errs[2] = t.list(conn, unix.NFT_MSG_GETRULE, kernel.Among(nftaTable, unix.NFTA_RULE_CHAIN, unix.NFTA_RULE_EXPRESSIONS, unix.NFTA_RULE_USERDATA))
	var sets [][]byte
	sets, errs[3] = t.list(conn, unix.NFT_MSG_GETSET, func(kind uint16) bool {
		return kind <= nftaSetExpression && kind != nftaSetHandle && kind != unix.NFTA_SET_PAD
	})
	for _, chain := range t.Chains {
		clearCounters(kernel.Find(chain, unix.NFTA_CHAIN_COUNTERS))
	}
	for i, rule := range t.Rules {
		t.Rules[i] = asInput(rule)
	}
	for _, set := range sets {
		lists, err := t.list(conn, unix.NFT_MSG_GETSETELEM, kernel.Among(unix.NFTA_SET_ELEM_LIST_ELEMENTS), kernel.Attribute(unix.NFTA_SET_ELEM_LIST_SET, kernel.Find(set, unix.NFTA_SET_NAME)))
		if err != nil {
			return err
		}
		s := nftSet{Set: set}
		for _, list := range lists {
			for _, element := range kernel.Attributes(kernel.Find(list, unix.NFTA_SET_ELEM_LIST_ELEMENTS)) {
				s.Elements = append(s.Elements, element)
			}
		}
		s.sort()
		t.Sets = append(t.Sets, s)
	}
	return errors.Join(errs[:]...)
}

func elementKey(element []byte) []byte {
	return kernel.Find(element, unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
}

func endsInterval(element []byte) uint32 {
	return field(element, unix.NFTA_SET_ELEM_FLAGS) & unix.NFT_SET_ELEM_INTERVAL_END
}

// sort puts each interval's end after its start, and before the start of the next.
func (s nftSet) sort() {
	slices.SortFunc(s.Elements, func(a, b []byte) int {
		return cmp.Or(bytes.Compare(elementKey(a), elementKey(b)), cmp.Compare(endsInterval(b), endsInterval(a)))
	})
}

// creation returns the requests that make the table, each object after those that it refers to.
func (t nftTable) creation() []kernel.Request {
	const create = unix.NLM_F_CREATE
	requests := []kernel.Request{t.request(unix.NFT_MSG_NEWTABLE, create|unix.NLM_F_EXCL, t.Table)}
	inline := map[string]bool{}
	for _, chain := range t.Chains {
		requests = append(requests, t.request(unix.NFT_MSG_NEWCHAIN, create, chain))
		inline[kernel.Text(kernel.Find(chain, unix.NFTA_CHAIN_NAME))] = field(chain, nftaChainFlags)&nftChainBinding != 0
	}
	for _, object := range t.Objects {
		requests = append(requests, t.request(unix.NFT_MSG_NEWOBJ, create, object))
	}
	for i, s := range t.Sets {
		requests = append(requests, t.request(unix.NFT_MSG_NEWSET, create, s.Set, kernel.Attribute(unix.NFTA_SET_ID, kernel.Big32(uint32(i+1)))))
		var list []byte
		for j, element := range s.Elements {
			list = append(list, kernel.Nested(unix.NFTA_LIST_ELEM, element)...)
			if j+1 == len(s.Elements) || len(list) > elementBytesAtOnce && endsInterval(s.Elements[j+1]) == 0 {
				requests = append(requests, t.request(unix.NFT_MSG_NEWSETELEM, create, t.naming(),
					kernel.Attribute(unix.NFTA_SET_ELEM_LIST_SET, kernel.Find(s.Set, unix.NFTA_SET_NAME)), kernel.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, list)))
				list = nil
			}
		}
	}
	// An inline chain takes no more rules once a rule jumps to it.
	for _, first := range []bool{true, false} {
		for _, rule := range t.Rules {
			if inline[kernel.Text(kernel.Find(rule, unix.NFTA_RULE_CHAIN))] == first {
				requests = append(requests, t.request(unix.NFT_MSG_NEWRULE, create|unix.NLM_F_APPEND, rule))
			}
		}
	}
	return requests
}

// replaceRuleset changes the calling thread's namespace in one transaction.
func replaceRuleset(present, wanted []nftTable) error {
	if len(present)+len(wanted) == 0 {
		return nil
	}
	boundary := append([]byte{0, 0}, kernel.Big16(unix.NFNL_SUBSYS_NFTABLES)...)
	requests, subjects := []kernel.Request{{Kind: unix.NFNL_MSG_BATCH_BEGIN, Flags: 0, Data: boundary}}, []string{"the nftables ruleset"}
	add := func(t nftTable, more ...kernel.Request) {
		requests, subjects = append(requests, more...), append(subjects, slices.Repeat([]string{t.String()}, len(more))...)
	}
	for _, t := range present {
		add(t, t.request(unix.NFT_MSG_DELTABLE, 0, t.naming()))
	}
	for _, t := range wanted {
		add(t, t.creation()...)
	}
	answers, err := kernel.Transact(append(requests, kernel.Request{Kind: unix.NFNL_MSG_BATCH_END, Flags: 0, Data: boundary}))
	if err != nil {
		return err
	}
	for i, subject := range subjects {
		if answers[i].Err != nil {
			return &Error{subject, answers[i].Err}
		}
	}
	return nil
}
