package setup

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// RouteSummary describes a pod's routes without what is particular to its address or node, so
// that two plain pods of one cluster have the same.
type RouteSummary struct {
	Routes []string `json:"routes"`
}

// Routes summarises the routes in all of the pod's tables, except those that the kernel made.
func Routes(pod network.Pod) (RouteSummary, error) {
	var summary RouteSummary
	err := pod.Enter(func() error {
		for _, f := range kernel.Families {
			routes, err := netlink.RouteListFiltered(int(f.Proto), &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
			if err != nil {
				return err
			}
			var gateways []netip.Addr
			for _, r := range routes {
				if r.Table == unix.RT_TABLE_MAIN && r.Gw != nil && destination(r).Bits() <= 0 {
					gateways = append(gateways, kernel.ToAddr(r.Gw))
				}
			}
			for _, r := range routes {
				if r.Protocol != unix.RTPROT_KERNEL && r.Protocol != unix.RTPROT_RA {
					summary.Routes = append(summary.Routes, describeRoute(f, r, pod.Addrs, gateways))
				}
			}
		}
		return nil
	})
	if err != nil {
		return RouteSummary{}, fmt.Errorf("list the pod's routes: %w", err)
	}
	slices.Sort(summary.Routes)
	return summary, nil
}

// Unusual returns the routes beyond the three kinds that every CNI makes.
func (s RouteSummary) Unusual() []string {
	return slices.DeleteFunc(slices.Clone(s.Routes), usualRoute.MatchString)
}

var usualRoute = regexp.MustCompile(`route to (everywhere|the gateway|the pod's network)( via the gateway)?$`)

// Diff describes, in the words of [OwnSetup], the routes of s that the replacement lacks.
func (s RouteSummary) Diff(replacement RouteSummary) (missing []string) {
	unmatched := slices.Clone(replacement.Routes)
	for _, route := range s.Routes {
		if i := slices.Index(unmatched, route); i >= 0 {
			unmatched = slices.Delete(unmatched, i, i+1)
		} else {
			missing = append(missing, route)
		}
	}
	return missing
}

func destination(r netlink.Route) netip.Prefix {
	if r.Dst == nil {
		return netip.Prefix{}
	}
	bits, _ := r.Dst.Mask.Size()
	return netip.PrefixFrom(kernel.ToAddr(r.Dst.IP), bits)
}

func describeRoute(f kernel.Family, r netlink.Route, own, gateways []netip.Addr) string {
	text := "an " + f.Name + " route to "
	switch to := destination(r); {
	case to.Bits() <= 0:
		text += "everywhere"
	case to.IsSingleIP() && slices.Contains(gateways, to.Addr()):
		text += "the gateway"
	case slices.ContainsFunc(own, to.Contains):
		text += "the pod's network"
	default:
		text += to.String()
	}
	if via := kernel.ToAddr(r.Gw); slices.Contains(gateways, via) {
		text += " via the gateway"
	} else if via.IsValid() {
		text += " via " + via.String()
	}
	switch r.Type {
	case unix.RTN_UNICAST:
	case unix.RTN_LOCAL:
		text += " that delivers locally"
	default:
		text += " that does not forward"
	}
	if r.Table != unix.RT_TABLE_MAIN {
		text += fmt.Sprintf(" in table %d", r.Table)
	}
	return text
}
