package identity

import (
	"context"
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
)

// Ranges keeps the KeptRangeSet true.
type Ranges struct {
	// Cache reads from memory.
	Cache client.Client
}

// Register has every change to a KeptAddress reconciled.
func (r Ranges) Register(mgr manager.Manager) error {
	theSet := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Name: v1alpha1.KeptRangeSetName}}}
	})
	return builder.ControllerManagedBy(mgr).For(&v1alpha1.KeptRangeSet{}).Watches(&v1alpha1.KeptAddress{}, theSet).Complete(r)
}

// Reconcile implements reconcile.Reconciler.
func (r Ranges) Reconcile(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
	var kept v1alpha1.KeptAddressList
	if err := r.Cache.List(ctx, &kept, client.UnsafeDisableDeepCopy); err != nil {
		return reconcile.Result{}, err
	}
	set := &v1alpha1.KeptRangeSet{ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.KeptRangeSetName}}
	_, err := controllerutil.CreateOrUpdate(ctx, r.Cache, set, func() error {
		set.Ranges = rangesAround(kept.Items)
		return nil
	})
	return reconcile.Result{}, err
}

// rangesAround gives ranges as small as nodes usually have, so that the set grows with the nodes and not with the pods.
func rangesAround(kept []v1alpha1.KeptAddress) []string {
	ranges := sets.New[string]()
	for _, k := range kept {
		if address, err := netip.ParseAddr(k.Spec.Address); err == nil {
			bits := 112
			if address.Is4() {
				bits = 26
			}
			ranges.Insert(netip.PrefixFrom(address, bits).Masked().String())
		}
	}
	return sets.List(ranges)
}
