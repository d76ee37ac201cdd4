package addresses

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"drover.dev/drover/network/kept"
)

// usualRange is taken for a node whose object does not give its own.
const usualRange = 24

// Obstacle says why this node cannot reserve a pod's present addresses, or is empty.
func (k *Keeper) Obstacle(ctx context.Context, present []netip.Addr) (string, error) {
	leases, err := k.leases(ctx)
	if err != nil {
		return "", err
	}
	ranges, err := rangesOf(ctx, k.cluster)
	for _, addr := range present {
		if _, leased := leases[addr]; !leased {
			return fmt.Sprintf("on %s it does not come from the IPAM plugin host-local", k.cluster.Node), err
		}
		if limit := limitOf(addr, ranges); !leases[addr].Reserved && countReserved(leases, addr) >= limit {
			return fmt.Sprintf("%s has reserved %d addresses for moved pods, which is its limit", k.cluster.Node, limit), err
		}
	}
	return "", err
}

// limitOf is half of the address's range, of which Kubernetes leaves the other half for the node's own pods.
func limitOf(addr netip.Addr, ranges []netip.Prefix) int {
	const largest = 12
	hostBits := 32 - usualRange
	if i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
		hostBits = addr.BitLen() - ranges[i].Bits()
	}
	return 1 << min(hostBits, largest) / 2
}

func countReserved(leases map[netip.Addr]kept.Lease, like netip.Addr) (count int) {
	for addr, lease := range leases {
		if lease.Reserved && addr.Is4() == like.Is4() {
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
