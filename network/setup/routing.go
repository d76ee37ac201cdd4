package setup

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// routing is a route or a policy rule, as the message that makes it. Both begin with a struct rtmsg, and
// share the attributes for the destination, the source, the priority and the table.
type routing struct {
	Header     unix.RtMsg `json:"header"`
	Attributes []byte     `json:"attributes"`
}

const rtaNexthopID = 30 // RTA_NH_ID

func (m routing) value(kind uint16) uint32 {
	return kernel.Number(binary.NativeEndian, kernel.Find(m.Attributes, kind))
}
func (m routing) priority() uint32 { return m.value(unix.RTA_PRIORITY) }
func (m routing) table() uint32    { return m.value(unix.RTA_TABLE) }

func (m routing) gateway() netip.Addr {
	return kernel.ToAddr(kernel.Find(m.Attributes, unix.RTA_GATEWAY))
}

func (m routing) destination() netip.Prefix {
	return netip.PrefixFrom(kernel.ToAddr(kernel.Find(m.Attributes, unix.RTA_DST)), int(m.Header.Dst_len))
}

func (m routing) isDefault() bool { return m.Header.Dst_len == 0 && m.table() == unix.RT_TABLE_MAIN }

func (m routing) byKernel() bool {
	return m.Header.Protocol == unix.RTPROT_KERNEL || m.Header.Protocol == unix.RTPROT_RA || m.Header.Flags&unix.RTM_F_CLONED != 0
}

func (m routing) equal(other routing) bool {
	return m.Header == other.Header && bytes.Equal(m.Attributes, other.Attributes)
}

func (m routing) familyName() string {
	return map[byte]string{kernel.IPv4.Proto: kernel.IPv4.Name, kernel.IPv6.Proto: kernel.IPv6.Name}[m.Header.Family]
}

func (m routing) describeRoute() string {
	to := "everywhere"
	if m.Header.Dst_len > 0 {
		to = m.destination().String()
	}
	if via := m.gateway(); via.IsValid() {
		to += " via " + via.String()
	}
	return fmt.Sprintf("an %s route to %s", m.familyName(), to)
}

func (m routing) describeRule() string {
	return fmt.Sprintf("an %s policy-routing rule with priority %d", m.familyName(), m.priority())
}

func (m routing) sameDestination(other routing) bool {
	return m.Header.Family == other.Header.Family && m.Header.Dst_len == other.Header.Dst_len && m.table() == other.table() &&
		bytes.Equal(kernel.Find(m.Attributes, unix.RTA_DST), kernel.Find(other.Attributes, unix.RTA_DST))
}

func (m routing) request(kind, flags uint16) kernel.Request {
	header, _ := binary.Append(nil, binary.NativeEndian, m.Header)
	return kernel.Request{Kind: kind, Flags: flags, Data: append(header, m.Attributes...)}
}

func listRouting(kind uint16) (found []routing, err error) {
	messages, err := kernel.Dump(unix.NETLINK_ROUTE, routing{}.request(kind, 0))
	for _, message := range messages {
		m := routing{Attributes: message[unix.SizeofRtMsg:]}
		if _, err := binary.Decode(message, binary.NativeEndian, &m.Header); err == nil && m.familyName() != "" {
			found = append(found, m)
		}
	}
	return found, err
}

// readRoutes reads those of the calling thread's namespace that the kernel did not make.
func readRoutes() ([]routing, error) {
	routes, err := listRouting(unix.RTM_GETROUTE)
	routes = slices.DeleteFunc(routes, routing.byKernel)
	for i, m := range routes {
		routes[i].Header.Flags &= unix.RTNH_F_ONLINK
		routes[i].Attributes = kernel.Only(m.Attributes, kernel.Except(unix.RTA_CACHEINFO))
	}
	return routes, err
}

// readRules reads the policy rules of the calling thread's namespace, without the local table's and Drover's.
func readRules() (rules []routing, localFirst bool, err error) {
	rules, err = listRouting(unix.RTM_GETRULE)
	locals := map[byte]bool{}
	rules = slices.DeleteFunc(rules, func(m routing) bool {
		local := m.table() == unix.RT_TABLE_LOCAL && m.priority() <= address.LocalRulePriority
		locals[m.Header.Family] = locals[m.Header.Family] || local
		return local || m.priority() == address.AdoptedRulePriority && m.value(unix.FRA_FWMASK) == address.AwayMask
	})
	return rules, !slices.Contains(slices.Collect(maps.Values(locals)), false), err
}

func (m routing) from() netip.Addr {
	if addr := kernel.ToAddr(kernel.Find(m.Attributes, unix.FRA_SRC)); addr.BitLen() == int(m.Header.Src_len) {
		return addr
	}
	return netip.Addr{}
}

// withAliases repeats each rule for the pod's address for the earlier ones that its sockets may still have.
func withAliases(rules []routing, present, adopted []netip.Addr) (all []routing) {
	for _, m := range rules {
		all = append(all, m)
		for _, old := range adopted {
			if now, _ := kernel.SameFamily(present, old); m.from() == now {
				alias := routing{m.Header, slices.Clone(m.Attributes)}
				copy(kernel.Find(alias.Attributes, unix.FRA_SRC), old.AsSlice())
				all = append(all, alias)
			}
		}
	}
	return all
}

func (r renumbering) rule(m routing) {
	r.prefix(kernel.Find(m.Attributes, unix.RTA_DST), m.Header.Dst_len)
	r.prefix(kernel.Find(m.Attributes, unix.RTA_SRC), m.Header.Src_len)
}

func (r renumbering) route(m routing) {
	r.rule(m)
	r.addresses(kernel.Find(m.Attributes, unix.RTA_GATEWAY))
	r.addresses(kernel.Find(m.Attributes, unix.RTA_PREFSRC))
	r.link(kernel.Find(m.Attributes, unix.RTA_OIF))
}

// mergeRoutes returns the pod's routes, and those that the CNI made for this node alone.
func mergeRoutes(own, fresh []routing) []routing {
	merged := slices.Clone(own)
	for _, m := range fresh {
		// Every node has a default route, so a pod without one has deleted it.
		if m.Header.Dst_len > 0 && !slices.ContainsFunc(own, m.sameDestination) {
			merged = append(merged, m)
		}
	}
	// A gateway must be reachable before it is used.
	hasGateway := func(m routing) int { return len(kernel.Find(m.Attributes, unix.RTA_GATEWAY)) }
	slices.SortStableFunc(merged, func(a, b routing) int { return cmp.Compare(hasGateway(a), hasGateway(b)) })
	return merged
}

// replaceRouting deletes and adds routes or rules until the calling thread's namespace has the wanted ones.
func replaceRouting(add, remove uint16, present, wanted []routing, describe func(routing) string) error {
	var requests []kernel.Request
	var subjects []routing
	for _, m := range present {
		if !slices.ContainsFunc(wanted, m.equal) {
			requests, subjects = append(requests, m.request(remove, 0)), append(subjects, m)
		}
	}
	for _, m := range wanted {
		if !slices.ContainsFunc(present, m.equal) {
			requests, subjects = append(requests, m.request(add, unix.NLM_F_CREATE|unix.NLM_F_APPEND)), append(subjects, m)
		}
	}
	answers, err := kernel.Do(unix.NETLINK_ROUTE, requests)
	for i, a := range answers {
		if a.Err != nil && !errors.Is(a.Err, unix.EEXIST) {
			return &Error{describe(subjects[i]), a.Err}
		}
	}
	return err
}
