package snapshot

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/transfer/store"
)

// busyInterval is how soon a deletion is tried again while another snapshot of the pod is written.
const busyInterval = 2 * time.Second

// Retention says which snapshots stay that no PodMigration uses. Zero means no limit. A suspension's always stays.
type Retention struct {
	// Count is for each pod's name.
	Count int32
	Age   time.Duration
}

// expired returns those of one pod's snapshots that are to go.
func (r Retention) expired(snapshots []v1alpha1.PodSnapshot, now time.Time) (expired []v1alpha1.PodSnapshot) {
	slices.SortFunc(snapshots, func(a, b v1alpha1.PodSnapshot) int { return b.CreationTimestamp.Compare(a.CreationTimestamp.Time) })
	var newer int32
	for _, s := range snapshots {
		switch {
		case s.DeletionTimestamp != nil, s.Status.Ready && s.Spec.Suspension:
		case !s.Status.Ready, r.Count > 0 && newer >= r.Count, r.Age > 0 && now.Sub(s.CreationTimestamp.Time) >= r.Age:
			expired = append(expired, s)
		default:
			newer++
		}
	}
	return expired
}

// Janitor deletes the PodSnapshots that have failed or expired, and frees the store of those that are deleted.
type Janitor struct {
	*Keeper
	Retention Retention
}

// Register has it woken when a migration lets go of a snapshot, too.
func (j Janitor) Register(mgr manager.Manager) error {
	used := func(_ context.Context, object client.Object) []reconcile.Request {
		if name := object.(*v1alpha1.PodMigration).Status.Snapshot; name != "" {
			return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: object.GetNamespace(), Name: name}}}
		}
		return nil
	}
	return builder.ControllerManagedBy(mgr).For(&v1alpha1.PodSnapshot{}).Watches(&v1alpha1.PodMigration{}, handler.EnqueueRequestsFromMapFunc(used)).
		Complete(reconcile.AsReconciler(mgr.GetClient(), j))
}

// inUse names the snapshots of a namespace that migrations write or restore.
func (j Janitor) inUse(ctx context.Context, namespace string) (sets.Set[string], error) {
	var migrations v1alpha1.PodMigrationList
	err := j.API.List(ctx, &migrations, client.InNamespace(namespace), client.HasLabels{v1alpha1.LabelUnfinished})
	names := sets.New[string]()
	for _, m := range migrations.Items {
		if !m.Status.Phase.Final() {
			names.Insert(m.Status.Snapshot)
		}
	}
	return names, err
}

// Reconcile implements reconcile.ObjectReconciler.
func (j Janitor) Reconcile(ctx context.Context, s *v1alpha1.PodSnapshot) (_ reconcile.Result, err error) {
	// A migration names a snapshot before that exists, so this order misses no use.
	var all v1alpha1.PodSnapshotList
	if err := j.API.List(ctx, &all, client.InNamespace(s.Namespace), client.MatchingFields{v1alpha1.FieldPodName: s.Spec.PodName}); err != nil {
		return reconcile.Result{}, err
	}
	var used sets.Set[string]
	expired := j.Retention.expired(all.Items, time.Now())
	if len(expired) > 0 || s.DeletionTimestamp != nil {
		if used, err = j.inUse(ctx, s.Namespace); err != nil || used.Has(s.Name) {
			return reconcile.Result{}, err
		}
	}
	if s.DeletionTimestamp != nil {
		return j.free(ctx, s)
	}
	for _, old := range expired {
		if !used.Has(old.Name) {
			// It may have become ready since it was listed.
			err = errors.Join(err, client.IgnoreNotFound(j.API.Delete(ctx, &old, client.Preconditions{ResourceVersion: &old.ResourceVersion})))
		}
	}
	if err != nil || j.Retention.Age == 0 || s.Spec.Suspension {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: max(time.Until(s.CreationTimestamp.Add(j.Retention.Age)), busyInterval)}, nil
}

var errBusy = errors.New("another snapshot of the pod is being written")

func (j Janitor) free(ctx context.Context, s *v1alpha1.PodSnapshot) (reconcile.Result, error) {
	if j.HasStore() {
		err := j.withStore(ctx, func(bucket *store.Store) error {
			return bucket.Sweep(ctx, lineage(s), func() ([]store.Ref, error) { return j.kept(ctx, s) })
		})
		if errors.Is(err, errBusy) {
			return reconcile.Result{RequeueAfter: busyInterval}, nil
		} else if err != nil {
			return reconcile.Result{}, err
		}
	}
	before := s.DeepCopy()
	controllerutil.RemoveFinalizer(s, v1alpha1.SnapshotFinalizer)
	return reconcile.Result{}, client.IgnoreNotFound(j.API.Patch(ctx, s, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{})))
}

// kept returns the snapshots of the same pod that stay.
func (j Janitor) kept(ctx context.Context, s *v1alpha1.PodSnapshot) (refs []store.Ref, err error) {
	// One that is no longer in use has its final status, so this order takes none for failed that is ready.
	used, err := j.inUse(ctx, s.Namespace)
	if err != nil {
		return nil, err
	}
	others, err := j.lineageOf(ctx, s)
	if err != nil {
		return nil, err
	}
	for _, other := range others {
		switch inUse := used.Has(other.Name); {
		case other.DeletionTimestamp != nil && !inUse:
		case !other.Status.Ready:
			return nil, errBusy
		default:
			key, err := j.key(ctx, false)
			if err != nil {
				return nil, err
			}
			refs = append(refs, key.ref(&other))
		}
	}
	return refs, nil
}
