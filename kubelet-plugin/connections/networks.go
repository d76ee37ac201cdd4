package connections

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"drover.dev/drover/network"
	"drover.dev/drover/network/flows"
	"drover.dev/drover/network/kernel"
)

// networks is what the node last published as its own.
type networks struct {
	mu sync.Mutex
	// ranges are the node's pod ranges, and strays the pods' addresses outside them. Many CNIs
	// hand out addresses without regard to a node's ranges.
	ranges  []netip.Prefix
	strays  []netip.Addr
	changed chan struct{}
}

func outside(ranges []netip.Prefix, addrs []netip.Addr) []netip.Addr {
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
	})
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

func addrsOf(pods []network.Pod) []netip.Addr {
	return slices.Concat(kernel.Collect(pods, func(pod network.Pod) []netip.Addr { return pod.Addrs })...)
}

func (n *networks) notice(pods []network.Pod) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !slices.Equal(n.strays, outside(n.ranges, addrsOf(pods))) {
		select {
		case n.changed <- struct{}{}:
		default:
		}
	}
}

// Networks returns what the node is to publish, so that others find the ends that it has: its pod
// ranges, and the addresses of the node and its pods that lie outside them.
func (k *Keeper) Networks(ctx context.Context, podCIDRs []string) ([]string, error) {
	own, err := flows.NodeAddresses()
	if err != nil {
		return nil, err
	}
	n := &k.networks
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ranges = parsePrefixes(podCIDRs)
	// A node is published even while containerd is away.
	if pods, err := k.pods(ctx); err == nil {
		n.strays = outside(n.ranges, addrsOf(pods))
	}
	single := kernel.Collect(outside(n.ranges, slices.Concat(own, n.strays)), func(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, a.BitLen()) })
	return kernel.Collect(slices.Concat(n.ranges, single), netip.Prefix.String), nil
}

// PodsChanged says that a pod may have come or gone. Run would notice only seconds later.
func (k *Keeper) PodsChanged(ctx context.Context) {
	if pods, err := k.pods(ctx); err == nil {
		k.networks.notice(pods)
	}
}

// NetworksChanged says that Networks would return something else now.
func (k *Keeper) NetworksChanged() <-chan struct{} { return k.networks.changed }
