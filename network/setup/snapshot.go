package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/network"
	"drover.dev/drover/network/address"
	"drover.dev/drover/network/kernel"
)

// maxSetupBytes bounds a Setup as JSON. It is some 5,000 firewall rules.
const maxSetupBytes = 3 << 20

// Powers says what the containers of a pod are allowed to change.
type Powers struct {
	// Network is CAP_NET_ADMIN.
	Network bool
	// Sysctls means that /proc/sys is writable, or can be made so.
	Sysctls bool
	// IPC is the path of the pod's IPC namespace, which holds some of its sysctls.
	IPC string
}

// Setup is the firewall, routing and sysctls of a pod that may have made its own. It includes the CNI's part,
// which the replacement turns out to have already. A Setup that has not changed encodes to the same JSON.
type Setup struct {
	Attachments []attachment  `json:"attachments"`
	Tables      []nftTable    `json:"tables,omitempty"`
	Legacy      []legacyTable `json:"legacy,omitempty"`
	Routes      []routing     `json:"routes,omitempty"`
	Rules       []routing     `json:"rules,omitempty"`
	Sysctls     sysctls       `json:"sysctls,omitempty"`
	NodeLimits  sysctls       `json:"nodeLimits,omitempty"`
	// UsualSysctls have the source's defaults.
	UsualSysctls sysctls `json:"usualSysctls,omitempty"`

	localFirst bool
}

// Error names a part of a pod's set-up that another namespace did not take.
type Error struct {
	Part  string
	Cause error
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s, which cannot be made again: %v", e.Part, e.Cause)
}
func (e *Error) Unwrap() error { return e.Cause }

// Read changes nothing.
func Read(pod network.Pod, powers Powers) (*Setup, error) {
	s := &Setup{}
	err := pod.Enter(func() error {
		adopted, err := address.AdoptedAddresses()
		if err != nil {
			return err
		}
		err = s.read(pod)
		s.Rules = slices.DeleteFunc(s.Rules, func(m routing) bool { return slices.Contains(adopted, m.from()) })
		return err
	})
	if err == nil && powers.Sysctls {
		s.NodeLimits = readSysctls(nodeLimits)
		err = withSysctls(pod, powers.IPC, func(defaults sysctls) error { s.Sysctls, s.UsualSysctls = splitSysctls(defaults); return nil })
	}
	if err != nil {
		return nil, fmt.Errorf("read the pod's network set-up: %w", err)
	}
	return s, nil
}

func (s *Setup) read(pod network.Pod) error {
	var errs [5]error
	s.Tables, errs[0] = kernel.WithConn(unix.NETLINK_NETFILTER, readRuleset)
	s.Legacy, errs[1] = readLegacyTables()
	s.Routes, errs[2] = readRoutes()
	s.Rules, s.localFirst, errs[3] = readRules()
	s.Attachments, errs[4] = readAttachments(pod.Addrs, s.Routes)
	return errors.Join(errs[:]...)
}

// Unportable describes what a move would not carry of the pod's network set-up.
func Unportable(pod network.Pod, powers Powers) (found []string, err error) {
	// The CNI makes its further links again, but not what the pod may have done to them.
	s, further := &Setup{}, socketsAt
	if powers.Network {
		further = nameLink
	}
	err = pod.Enter(func() (err error) {
		if found, err = ownLinksAndAddresses(pod.Addrs, further); err != nil || !powers.Network {
			return err
		}
		readErr := s.read(pod)
		qdiscs, qdiscErr := ownTrafficControl()
		others, otherErr := ownOddments(s.Attachments)
		bound, boundErr := s.boundTargets(pod)
		found = slices.Concat(found, qdiscs, others, bound, s.unportable())
		return errors.Join(readErr, qdiscErr, otherErr, boundErr)
	})
	if err == nil && len(found) == 0 && len(s.Tables)+len(s.Legacy) > 0 {
		err = inScratch(pod, s.rehearse)
	}
	if refused, ok := errors.AsType[*Error](err); ok {
		return []string{refused.Error()}, nil
	} else if err != nil {
		return nil, fmt.Errorf("inspect the pod's network: %w", err)
	}
	slices.Sort(found)
	return slices.Compact(found), nil
}

func (s *Setup) unportable() []string {
	found := slices.Concat(slices.Concat(kernel.Collect(s.Tables, nftTable.unportable)...), slices.Concat(kernel.Collect(s.Legacy, legacyTable.unportable)...))
	if encoded, _ := json.Marshal(s); len(encoded) > maxSetupBytes {
		found = append(found, fmt.Sprintf("more than %d MiB of rules and routes", maxSetupBytes>>20))
	}
	if !s.localFirst {
		found = append(found, "moved the policy-routing rule of the local table")
	}
	for _, m := range s.Rules {
		if m.priority() <= address.LocalRulePriority {
			found = append(found, m.describeRule()+", which Drover needs for the old address")
		}
	}
	for _, m := range s.Routes {
		via := m.gateway()
		known := func(a attachment) bool { return via == a.Gateway || via == a.Addr.Addr() }
		switch {
		case kernel.Find(m.Attributes, unix.RTA_MULTIPATH) != nil, kernel.Find(m.Attributes, rtaNexthopID) != nil:
			found = append(found, m.describeRoute()+" with several next hops or a next-hop object")
		case via.IsValid() && !via.IsLoopback() && !slices.ContainsFunc(s.Attachments, known):
			found = append(found, m.describeRoute()+", a neighbour on this node")
		}
	}
	return found
}

// rehearse makes the firewall in an empty namespace, which has no link for a netdev table.
func (s *Setup) rehearse() error {
	errs := kernel.Collect(s.Legacy, legacyTable.install)
	tables := slices.DeleteFunc(slices.Clone(s.Tables), func(t nftTable) bool { return t.Family == unix.NFPROTO_NETDEV })
	return errors.Join(append(errs, replaceRuleset(nil, tables))...)
}

// Installer gives a replacement the set-up of the pod that it replaces. Its zero value is ready.
type Installer struct {
	// fresh is what the CNI made.
	fresh *Setup
}

// Install consumes s. It comes after address.Adopt, and may be repeated with a later Setup of the same pod.
// Wherever s has the old pod's address, gateway, subnet route or link, the replacement gets its own, or the address that it wears.
func (in *Installer) Install(pod network.Pod, powers Powers, s *Setup) error {
	if powers.Sysctls {
		install := func(defaults sysctls) error { return s.Sysctls.install(s.UsualSysctls, defaults) }
		if err := errors.Join(s.NodeLimits.requireOfNode(), withSysctls(pod, powers.IPC, install)); err != nil {
			return err
		}
	}
	if !powers.Network {
		return nil
	}
	return pod.Enter(func() error {
		present := &Setup{}
		adopted, err := address.AdoptedAddresses()
		outfit, wornErr := address.Worn(pod.Addrs)
		if err := errors.Join(err, wornErr, present.read(pod)); err != nil {
			return err
		}
		if in.fresh == nil {
			in.fresh = present
		}
		r := renumber(s.Attachments, in.fresh.Attachments)
		for old, now := range r.addrs {
			r.addrs[old] = outfit.Inner(now)
		}
		pod := outfit.Inside(pod)
		if err := errors.Join(lowerMTUs(s.Attachments, present.Attachments, r), in.installFirewall(present, s, r), address.InstallAdoptRules(pod, true)); err != nil {
			return err
		}
		if slices.ContainsFunc(s.Attachments, func(a attachment) bool { return r.seen[a.Addr.Addr()] }) {
			if err := showPresentAddresses(pod.Addrs, adopted); err != nil {
				return err
			}
		}
		return in.installRouting(present, s, r, pod.Addrs, adopted)
	})
}

func (in *Installer) installFirewall(present, s *Setup, r renumbering) error {
	for _, t := range s.Legacy {
		r.legacyTable(t)
		if err := t.install(); err != nil {
			return err
		}
	}
	for _, t := range s.Tables {
		r.table(t)
	}
	// A table that the CNI makes on this node alone stays.
	stale := slices.DeleteFunc(slices.Clone(present.Tables), func(t nftTable) bool {
		same := func(other nftTable) bool { return t.Family == other.Family && t.name() == other.name() }
		return slices.ContainsFunc(in.fresh.Tables, same) && !slices.ContainsFunc(s.Tables, same)
	})
	return replaceRuleset(stale, s.Tables)
}

func (in *Installer) installRouting(present, s *Setup, r renumbering, addrs, adopted []netip.Addr) error {
	for _, m := range s.Routes {
		r.route(m)
	}
	for _, m := range s.Rules {
		r.rule(m)
	}
	return errors.Join(
		replaceRouting(unix.RTM_NEWROUTE, unix.RTM_DELROUTE, present.Routes, mergeRoutes(s.Routes, in.fresh.Routes), routing.describeRoute),
		replaceRouting(unix.RTM_NEWRULE, unix.RTM_DELRULE, present.Rules, withAliases(s.Rules, addrs, adopted), routing.describeRule))
}
