// Package addresses makes a node's kernel and IPAM agree with the cluster's KeptAddresses.
package addresses

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/layout"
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
	ranges  atomic.Pointer[[]netip.Prefix]

	// mu is held for a pass.
	mu         sync.Mutex
	translator kept.Translator
	// own is the node's object, as read at ownRead.
	own     corev1.Node
	ownRead time.Time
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
		if err := k.Pass(ctx); err != nil && ctx.Err() == nil {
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

// Follow takes the node's present object, which may have been made anew with other ranges.
func (k *Keeper) Follow(own *corev1.Node) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if own.UID != k.own.UID {
		k.wake()
	}
	k.own, k.ownRead = *own.DeepCopy(), time.Now()
}

// Pass returns once the node agrees with the KeptAddresses.
func (k *Keeper) Pass(ctx context.Context) error {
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
	unread := k.readOwn(ctx, len(entries) > 0)
	// An address is given up only after nothing is translated to it here.
	if err = errors.Join(k.translator.Apply(routes, local, v1alpha1.PodRanges(&k.own)), unread); err == nil {
		err = errors.Join(k.reserve(ctx, entries), k.dropEnded(ctx, entries))
	}
	k.idle = len(objects) == 0 && err == nil
	return err
}

// reserve also covers present addresses: the other nodes translate to one for a moment after its pod has ended.
func (k *Keeper) reserve(ctx context.Context, entries []entry) error {
	ranges := v1alpha1.PodRanges(&k.own)
	// A node without a range may be given any.
	joining := k.own.UID != "" && len(ranges) == 0
	store, err := k.store(ctx, joining)
	if err != nil || store == "" {
		return err
	}
	leases, err := store.Leases()
	if err != nil {
		return err
	}
	wanted := map[netip.Addr]bool{}
	for _, e := range entries {
		for _, addr := range []netip.Addr{e.address, e.to} {
			lease, taken := leases[addr]
			if addr.IsValid() && (joining || lease.Sandbox() != "" || taken && len(ranges) == 0 || slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })) {
				wanted[addr] = true
			}
		}
	}
	leases, err = store.Reserve(wanted, k.runtime.RunsSandbox(ctx))
	if err = errors.Join(err, kept.Record(layout.Reservations).Save(store, slices.Collect(maps.Keys(wanted)))); err == nil && joining && len(entries) > 0 {
		err = k.welcomeRanges(ctx)
	}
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
	return errors.Join(k.translator.Vacate(vacant), kept.Answer(vacant))
}

// vacate reports whether the sandbox that was given a kept address has gone. A stranger's is made anew, with another
// address: it can have got this one only from a CNI that does not go by the Node's ranges, before the agent ran.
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
