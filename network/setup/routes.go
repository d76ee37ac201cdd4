package setup

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
)

// RouteSummary describes a pod's routes without what is particular to its address or node, so
// that two plain pods of one cluster have the same.
type RouteSummary []string

// Routes summarises the routes in all of the pod's tables, except those that the kernel made.
func Routes(pod network.Pod) (summary RouteSummary, err error) {
	var routes []routing
	if err := pod.Enter(func() error { routes, err = listRouting(unix.RTM_GETROUTE); return err }); err != nil {
		return nil, fmt.Errorf("list the pod's routes: %w", err)
	}
	var gateways []netip.Addr
	for _, m := range routes {
		if m.isDefault() && m.gateway().IsValid() {
			gateways = append(gateways, m.gateway())
		}
	}
	for _, m := range slices.DeleteFunc(routes, routing.byKernel) {
		summary = append(summary, m.summarise(pod.Addrs, gateways))
	}
	slices.Sort(summary)
	return summary, nil
}

// Unusual returns the routes beyond the three kinds that every CNI makes.
func (s RouteSummary) Unusual() []string {
	return slices.DeleteFunc(slices.Clone(s), usualRoute.MatchString)
}

var usualRoute = regexp.MustCompile(`route to (everywhere|the gateway|the pod's network)( via the gateway)?$`)

// Diff describes, in the words of [Own], the routes of s that the replacement lacks.
func (s RouteSummary) Diff(replacement RouteSummary) (missing []string) {
	unmatched := slices.Clone(replacement)
	for _, route := range s {
		if i := slices.Index(unmatched, route); i >= 0 {
			unmatched = slices.Delete(unmatched, i, i+1)
		} else {
			missing = append(missing, route)
		}
	}
	return missing
}

func (m routing) summarise(own, gateways []netip.Addr) string {
	text := "an " + m.familyName() + " route to "
	switch to := m.destination(); {
	case to.Bits() <= 0:
		text += "everywhere"
	case to.IsSingleIP() && slices.Contains(gateways, to.Addr()):
		text += "the gateway"
	case slices.ContainsFunc(own, to.Contains):
		text += "the pod's network"
	default:
		text += to.String()
	}
	if via := m.gateway(); slices.Contains(gateways, via) {
		text += " via the gateway"
	} else if via.IsValid() {
		text += " via " + via.String()
	}
	switch m.Header.Type {
	case unix.RTN_UNICAST:
	case unix.RTN_LOCAL:
		text += " that delivers locally"
	default:
		text += " that does not forward"
	}
	if m.table() != unix.RT_TABLE_MAIN {
		text += fmt.Sprintf(" in table %d", m.table())
	}
	return text
}
