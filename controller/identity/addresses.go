// Package identity keeps true what the cluster knew of a pod that moves: its addresses, what it owns, and its token.
package identity

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
)

// Addresses writes KeptAddresses.
type Addresses struct{ API client.Client }

// Follow makes the pod's KeptAddresses agree with a migration's stored status. It comes before each of its actions, so
// the addresses are reserved before the pod is paused, and lead elsewhere before it is deleted.
func (a Addresses) Follow(ctx context.Context, m *v1alpha1.PodMigration) error {
	status := &m.Status
	// The ledger has forgotten what an earlier attempt reserved.
	if plan := status.Ledger.Addresses; len(plan.Kept) == 0 && !plan.Pinned && (status.Attempt <= 1 || !status.Phase.Final()) || m.Spec.DryRun {
		return nil
	}
	var list v1alpha1.KeptAddressList
	if err := a.API.List(ctx, &list, client.InNamespace(m.Namespace), client.MatchingFields{v1alpha1.FieldPodUID: string(status.SourcePodUID)}); err != nil {
		return err
	}
	var errs []error
	for _, kept := range list.Items {
		next := kept.DeepCopy()
		if !advance(next, m, time.Now()) {
			errs = append(errs, client.IgnoreNotFound(a.API.Delete(ctx, &kept, client.Preconditions{UID: &kept.UID})))
		} else if !equality.Semantic.DeepEqual(next, &kept) {
			errs = append(errs, client.IgnoreNotFound(a.API.Update(ctx, next)))
		}
	}
	for _, fresh := range toReserve(m) {
		if !slices.ContainsFunc(list.Items, func(kept v1alpha1.KeptAddress) bool { return kept.Name == fresh.Name }) {
			errs = append(errs, a.API.Create(ctx, fresh))
		}
	}
	return errors.Join(errs...)
}

// toReserve goes by the addresses that the controller itself has noted, so a node cannot claim another's.
func toReserve(m *v1alpha1.PodMigration) (fresh []*v1alpha1.KeptAddress) {
	status, plan := &m.Status, m.Status.Ledger.Addresses
	if status.Strategy != v1alpha1.StrategyLive || status.Phase != v1alpha1.PhaseParking && status.Phase != v1alpha1.PhaseCopying {
		return nil
	}
	for _, ip := range status.SourceIPs {
		address, err := netip.ParseAddr(ip)
		if known := slices.Contains(plan.Kept, ip); err == nil && (known || plan.Passing || plan.Pinned) {
			fresh = append(fresh, &v1alpha1.KeptAddress{
				ObjectMeta: metav1.ObjectMeta{Namespace: m.Namespace, Name: v1alpha1.KeptAddressName(address), OwnerReferences: []metav1.OwnerReference{sourceOf(m), ownerOf(m)}},
				Spec:       v1alpha1.KeptAddressSpec{Address: ip, FormerPodUID: status.SourcePodUID, PodUID: status.SourcePodUID, To: ip, Node: status.SourceNode, Passing: !known},
			})
		}
	}
	return fresh
}

// advance changes an address of the old pod, and reports whether it is still to be kept.
func advance(kept *v1alpha1.KeptAddress, m *v1alpha1.PodMigration, now time.Time) bool {
	status, spec := &m.Status, &kept.Spec
	switch {
	case status.Phase.Final() || status.Strategy != v1alpha1.StrategyLive:
		// An earlier migration that ends late leaves alone what a later one looks after.
		if !slices.Contains(kept.OwnerReferences, ownerOf(m)) {
			return true
		}
		kept.OwnerReferences = []metav1.OwnerReference{sourceOf(m)}
		return spec.To != "" && spec.To != spec.Address
	case status.Phase == v1alpha1.PhaseFinishing:
		sameFamily := func(ip string) bool { return is4(ip) == is4(spec.Address) }
		i := slices.IndexFunc(status.TargetIPs, sameFamily)
		if i < 0 || status.Ledger.Addresses.Pinned {
			return false
		}
		kept.OwnerReferences = []metav1.OwnerReference{podOwner(status.TargetPod, status.TargetPodUID)}
		if spec.PodUID, spec.To, spec.Node = status.TargetPodUID, status.TargetIPs[i], status.TargetNode; spec.Passing && spec.Until == nil {
			spec.Until = new(metav1.NewTime(now.Add(v1alpha1.PassingAddressLifetime)))
		}
	case status.Checkpoint != nil:
		kept.OwnerReferences, spec.To, spec.Node = []metav1.OwnerReference{ownerOf(m)}, "", ""
	case !slices.Contains(kept.OwnerReferences, ownerOf(m)):
		kept.OwnerReferences = []metav1.OwnerReference{sourceOf(m), ownerOf(m)}
	}
	return true
}

func is4(ip string) bool {
	address, _ := netip.ParseAddr(ip)
	return address.Is4()
}

func podOwner(name string, uid types.UID) metav1.OwnerReference {
	return metav1.OwnerReference{APIVersion: corev1.SchemeGroupVersion.String(), Kind: "Pod", Name: name, UID: uid}
}

func sourceOf(m *v1alpha1.PodMigration) metav1.OwnerReference {
	return podOwner(m.Spec.PodName, m.Status.SourcePodUID)
}

func ownerOf(m *v1alpha1.PodMigration) metav1.OwnerReference {
	return metav1.OwnerReference{APIVersion: v1alpha1.GroupVersion.String(), Kind: "PodMigration", Name: m.Name, UID: m.UID}
}

// Reconcile deletes a passing address when its time is up.
func (a Addresses) Reconcile(ctx context.Context, kept *v1alpha1.KeptAddress) (reconcile.Result, error) {
	if kept.Spec.Until == nil {
		return reconcile.Result{}, nil
	}
	if left := time.Until(kept.Spec.Until.Time); left > 0 {
		return reconcile.Result{RequeueAfter: left}, nil
	}
	return reconcile.Result{}, client.IgnoreNotFound(a.API.Delete(ctx, kept, client.Preconditions{UID: &kept.UID}))
}
