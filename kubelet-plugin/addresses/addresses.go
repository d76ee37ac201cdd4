// Package addresses makes a node's kernel and IPAM agree with the cluster's KeptAddresses.
package addresses

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/network/kept"
)

const (
	// repairInterval is how soon rules and reservations that something else has removed are back.
	repairInterval = 10 * time.Second
	retryInterval  = time.Second
)

// Keeper is a node's.
type Keeper struct {
	cluster *cluster.Cluster
	runtime *node.Runtime
	due     chan struct{}

	// mu is held for a pass.
	mu         sync.Mutex
	translator kept.Translator
	// ranges are the node's for pods, as read at rangesRead.
	ranges     []netip.Prefix
	rangesRead time.Time
	// idle means that the last pass found no KeptAddress, and left nothing of one.
	idle bool
}

// NewKeeper does nothing to the node.
func NewKeeper(cluster *cluster.Cluster, runtime *node.Runtime) *Keeper {
	return &Keeper{cluster: cluster, runtime: runtime, due: make(chan struct{}, 1)}
}

// Run works until ctx ends. What it has made stays, and is changed only once the API server has answered.
func (k *Keeper) Run(ctx context.Context) error {
	if err := errors.Join(k.cluster.FollowKeptAddresses(ctx, k.wake), k.cluster.FollowPods(ctx, func(*corev1.Pod) { k.wake() }, func(types.UID) { k.wake() })); err != nil {
		return err
	}
	for {
		next := repairInterval
		if err := k.pass(ctx); err != nil && ctx.Err() == nil {
			log.FromContext(ctx).Error(err, "Failed to keep the addresses of moved pods")
			next = retryInterval
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-k.due:
		case <-time.After(next):
		}
	}
}

func (k *Keeper) wake() {
	select {
	case k.due <- struct{}{}:
	default:
	}
}

// entry is a KeptAddress that is well formed. to is zero while its pod runs nowhere.
type entry struct {
	*v1alpha1.KeptAddress
	address, to netip.Addr
}

// Cover returns once the kept addresses in the ranges of the node's present object are reserved. Its CNI must be set up.
func (k *Keeper) Cover(ctx context.Context, own *corev1.Node) error {
	k.mu.Lock()
	k.ranges = v1alpha1.PodRanges(own)
	k.mu.Unlock()
	return k.pass(ctx)
}

func (k *Keeper) pass(ctx context.Context) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	objects, err := k.cluster.KeptAddresses(ctx)
	if err != nil || len(objects) == 0 && k.idle {
		return err
	}
	var entries []entry
	var local []netip.Addr
	routes := kept.Routes{}
	for i := range objects {
		e := entry{KeptAddress: &objects[i]}
		if e.address.UnmarshalText([]byte(e.Spec.Address)) != nil || e.to.UnmarshalText([]byte(e.Spec.To)) != nil || !e.address.IsGlobalUnicast() ||
			e.to.IsValid() && e.to.Is4() != e.address.Is4() {
			continue
		}
		if entries = append(entries, e); e.to != e.address {
			routes[e.address] = e.to
		}
		if e.Spec.Node == k.cluster.Node && e.to.IsValid() {
			local = append(local, e.to)
		}
	}
	// An address is given up only after nothing is translated to it here.
	if err = k.translator.Apply(routes, local); err == nil {
		err = errors.Join(k.reserve(ctx, entries), k.dropEnded(ctx, entries))
	}
	k.idle = len(objects) == 0 && err == nil
	return err
}

// reserve also covers present addresses: the other nodes translate to one for a moment after its pod has ended.
func (k *Keeper) reserve(ctx context.Context, entries []entry) error {
	ipam, err := k.runtime.IPAM(ctx)
	store := ipam.HostLocal
	if err != nil || store == "" {
		return err
	}
	leases, err := store.Leases()
	if err := errors.Join(err, k.readRanges(ctx, len(entries) > 0)); err != nil {
		return err
	}
	wanted := map[netip.Addr]bool{}
	for _, e := range entries {
		for _, addr := range []netip.Addr{e.address, e.to} {
			if _, taken := leases[addr]; taken || slices.ContainsFunc(k.ranges, func(p netip.Prefix) bool { return p.Contains(addr) }) {
				wanted[addr] = true
			}
		}
	}
	leases, err = store.Reserve(wanted, k.runtime.RunsSandbox(ctx))
	var vacant []netip.Addr
	for _, e := range entries {
		if wanted[e.address] && e.to != e.address && err == nil {
			var free bool
			if free, err = k.vacate(ctx, e, leases[e.address].Sandbox()); free {
				vacant = append(vacant, e.address)
			}
		}
	}
	if err != nil {
		return err
	}
	return kept.Answer(vacant)
}

// vacate reports whether the sandbox that was given a kept address has gone. A stranger's is made anew, with another
// address: it can have got this one only on a node that ran it before its agent, in spite of TaintNotReady.
func (k *Keeper) vacate(ctx context.Context, e entry, id string) (bool, error) {
	sandbox, err := k.runtime.Sandbox(ctx, id)
	if err != nil || sandbox == nil || !sandbox.Ready {
		return true, err
	}
	if sandbox.Pod == e.Spec.FormerPodUID || sandbox.Pod == e.Spec.PodUID || sandbox.Created.Before(e.CreationTimestamp.Time) {
		return false, nil
	}
	log.FromContext(ctx).Info("A pod was given a kept address, and gets a new sandbox", "podUID", sandbox.Pod, "address", e.address)
	return true, k.runtime.StopSandbox(ctx, id)
}

// readRanges asks the API server until the node has some, since they never change after that.
func (k *Keeper) readRanges(ctx context.Context, needed bool) error {
	if !needed || k.ranges != nil || time.Since(k.rangesRead) < repairInterval {
		return nil
	}
	ranges, err := rangesOf(ctx, k.cluster)
	if err == nil {
		k.ranges, k.rangesRead = ranges, time.Now()
	}
	return err
}

func rangesOf(ctx context.Context, c *cluster.Cluster) ([]netip.Prefix, error) {
	var own corev1.Node
	if err := c.API().Get(ctx, client.ObjectKey{Name: c.Node}, &own); client.IgnoreNotFound(err) != nil {
		return nil, fmt.Errorf("read the node's pod ranges: %w", err)
	}
	return v1alpha1.PodRanges(&own), nil
}

// dropEnded deletes the addresses of this node's pods that have finished, or whose sandbox was made anew. Those of a
// deleted pod are the garbage collector's.
func (k *Keeper) dropEnded(ctx context.Context, entries []entry) (err error) {
	for _, e := range entries {
		if e.Spec.Node != k.cluster.Node || e.InMove() || len(e.OwnerReferences) == 0 {
			continue
		}
		pod := k.cluster.Pod(e.Namespace, e.OwnerReferences[0].Name, e.Spec.PodUID)
		if pod == nil {
			continue
		}
		renumbered := len(pod.Status.PodIPs) > 0 && !slices.Contains(pod.Status.PodIPs, corev1.PodIP{IP: e.Spec.To})
		if renumbered || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
			err = errors.Join(err, client.IgnoreNotFound(k.cluster.API().Delete(ctx, e.DeepCopy(), client.Preconditions{ResourceVersion: &e.ResourceVersion})))
		}
	}
	return err
}
