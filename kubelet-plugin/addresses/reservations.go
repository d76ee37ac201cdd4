package addresses

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/network/kept"
)

// usualHostBits is the size of the range of a node whose object does not give its own.
const usualHostBits = 8

// Obstacle says why this node cannot reserve a pod's present addresses, or is empty.
func (k *Keeper) Obstacle(ctx context.Context, present []netip.Addr) (string, error) {
	leases, err := k.leases(ctx)
	if err != nil {
		return "", err
	}
	ranges, err := k.rangesFor(ctx, present)
	for _, addr := range present {
		if _, leased := leases[addr]; !leased {
			return fmt.Sprintf("on %s it does not come from the IPAM plugin host-local", k.cluster.Node), err
		}
		pods := rangeOf(addr, ranges)
		if limit := limitOf(pods); !leases[addr].Reserved && countReserved(leases, pods) >= limit {
			return fmt.Sprintf("%s has reserved %d addresses for moved pods, which is its limit", k.cluster.Node, limit), err
		}
	}
	return "", err
}

// rangesFor asks the API server only if the node seems to have got other ranges. A standby asks for each checkpoint,
// and must outlast an outage.
func (k *Keeper) rangesFor(ctx context.Context, present []netip.Addr) ([]netip.Prefix, error) {
	if known := k.ranges.Load(); known != nil && (len(*known) == 0 || slices.ContainsFunc(*known, func(p netip.Prefix) bool { return slices.ContainsFunc(present, p.Contains) })) {
		return *known, nil
	}
	own, err := k.fetchOwn(ctx)
	ranges := v1alpha1.PodRanges(&own)
	if own.Name != "" {
		k.ranges.Store(&ranges)
	}
	return ranges, err
}

// rangeOf returns the one of the node's ranges that has the address, or else one of the usual size.
func rangeOf(addr netip.Addr, ranges []netip.Prefix) netip.Prefix {
	if i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
		return ranges[i]
	}
	return netip.PrefixFrom(addr, addr.BitLen()-usualHostBits)
}

// limitOf is half of a range, of which Kubernetes leaves the other half for the node's own pods.
func limitOf(pods netip.Prefix) int {
	const largest = 12
	return 1 << min(pods.Addr().BitLen()-pods.Bits(), largest) / 2
}

func countReserved(leases map[netip.Addr]kept.Lease, within netip.Prefix) (count int) {
	for addr, lease := range leases {
		if lease.Reserved && within.Contains(addr) {
			count++
		}
	}
	return count
}

// GivesAgain reports whether the CNI gives a replacement the very same addresses, if that asks with CalicoPin.
func (k *Keeper) GivesAgain(ctx context.Context) (bool, error) {
	ipam, err := k.runtime.IPAM(ctx)
	return ipam.Calico, err
}

// Reserved reports whether no other pod can be given any of the addresses.
func (k *Keeper) Reserved(ctx context.Context, present []netip.Addr) (bool, error) {
	leases, err := k.leases(ctx)
	return !slices.ContainsFunc(present, func(addr netip.Addr) bool { return !leases[addr].Reserved }), err
}

func (k *Keeper) leases(ctx context.Context) (map[netip.Addr]kept.Lease, error) {
	ipam, err := k.runtime.IPAM(ctx)
	if err != nil || ipam.HostLocal == "" {
		return nil, err
	}
	return ipam.HostLocal.Leases()
}
