package lock

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
)

// Forward sends new TCP connections and all UDP for the pod's addresses, held packets included,
// to the address of the same family in to. The replacement sees them come from the old address.
// The pod's sockets stay locked, and the peers of its connections get a reset, unless they are spared.
//
// It cannot be undone. Everything it sets up is in the pod's namespace and ends with it.
func (l *Lock) Forward(to []netip.Addr) error {
	return l.change("forward", func() error {
		if err := l.beginForwarding(to, false); err != nil {
			return err
		}
		l.replay()
		return network.EnterNamespace(l.ns, kernel.ResetConnections)
	})
}

// Forward is [Lock.Forward] for a process that no longer has the Lock. It succeeds if the
// namespace is gone.
func Forward(pod network.Pod, to []netip.Addr) error {
	l, err := Prepare(pod)
	if err != nil {
		return network.IgnoreGone(err)
	}
	return errors.Join(l.Forward(to), l.Close())
}

func pairAddrs(from, to []netip.Addr) (map[netip.Addr]netip.Addr, error) {
	if len(to) == 0 {
		return nil, nil // The pod has gone nowhere, so all that comes is refused.
	} else if err := network.CheckAddrs(to); err != nil {
		return nil, err
	}
	pairs := map[netip.Addr]netip.Addr{}
	for _, old := range from {
		if replacement, ok := kernel.SameFamily(to, old); ok {
			pairs[old] = replacement
		}
	}
	if len(pairs) == 0 {
		return nil, fmt.Errorf("the addresses %v and %v have no family in common", from, to)
	}
	return pairs, nil
}

func (l *Lock) beginForwarding(to []netip.Addr, intercept bool) error {
	routes, err := pairAddrs(slices.Concat(l.pod.Addrs, l.outfit.Inside(l.pod).Addrs), to)
	if err != nil {
		return err
	}
	for old := range routes {
		enable := func() error { return kernel.SetSysctl(kernel.FamilyOf(old).Name+"/conf/all/forwarding", "1") }
		if err := network.EnterNamespace(l.ns, enable); err != nil {
			return err
		}
	}
	l.conn.FlushSet(stageIntercepting.set())
	errs := []error{stageEngaged.begin(l.conn), stageForwarding.begin(l.conn)}
	if intercept {
		errs = append(errs, stageIntercepting.begin(l.conn))
	}
	for old, replacement := range routes {
		errs = append(errs, l.conn.SetAddElements(forwardMap(kernel.FamilyOf(old)), []nftables.SetElement{{Key: old.AsSlice(), Val: replacement.AsSlice()}}))
	}
	return errors.Join(append(errs, l.conn.Flush())...)
}
