// Package migration reconciles PodMigrations: it observes, has package plan decide, stores the status, and then acts.
package migration

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/identity"
	"drover.dev/drover/controller/migration/plan"
)

// tick is how often an unfinished migration looks at the clock and the nodes, unless it is in the lobby.
const tick = time.Second

// Limits bound the migrations of a cluster. Zero means no limit.
type Limits struct {
	// AtOnce is how many pods may move live at once.
	AtOnce int32
	// PerMinute and PerMinuteFromANode bound the moves that begin in the cluster and on each node.
	PerMinute, PerMinuteFromANode int32
}

// Dependents is identity.Dependents.
type Dependents interface {
	Check(context.Context, *corev1.Pod) (*v1alpha1.Problem, error)
	ToMigration(context.Context, *v1alpha1.PodMigration) error
	ToSource(context.Context, *v1alpha1.PodMigration) error
	ToReplacement(context.Context, *v1alpha1.PodMigration) error
}

// Reconciler is safe for concurrent use.
type Reconciler struct {
	// LacksKarpenter, if set, reports whether the cluster is known to have none. See replacement.AdmitTemplates.
	LacksKarpenter func(context.Context) bool

	// api reads from the API server, and cache from memory.
	api    client.Client
	cache  client.Reader
	events events.EventRecorder
	watch  func(migration reconcile.Request, pods ...string)
	// podLocks keeps two migrations of one pod from both finding no rival.
	podLocks keymutex.KeyMutex
	turns    turns
	lobby    lobby

	dependents Dependents
	addresses  identity.Addresses
	tokens     identity.Tokens
	storing    storing
}

// NewReconciler takes a function that has a migration reconciled when one of the named pods changes.
func NewReconciler(api client.Client, cache client.Reader, events events.EventRecorder, watch func(migration reconcile.Request, pods ...string),
	dependents Dependents, snapshots Snapshots, limits Limits,
) *Reconciler {
	const podLocks = 256
	return &Reconciler{
		api: api, cache: cache, events: events, watch: watch, podLocks: keymutex.NewHashed(podLocks),
		dependents: dependents, addresses: identity.Addresses{API: api}, tokens: identity.Tokens{API: api}, storing: storing{snapshots, api},
		turns: turns{clusterLimit: limits.AtOnce, rates: rates{perCluster: limits.PerMinute, perNode: limits.PerMinuteFromANode}},
	}
}

// Reconcile implements reconcile.Reconciler.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	r.lobby.leave(request)
	defer r.lobby.stirUnlessIn(request)
	migration, err := r.unsettled(ctx, request)
	if err != nil {
		return reconcile.Result{}, err
	}
	if migration == nil {
		r.watch(request)
		return reconcile.Result{}, nil
	}
	switch err := r.advance(ctx, request, migration); {
	case apierrors.IsConflict(err), err == nil && plan.AwaitsReservation(&migration.Status):
		return reconcile.Result{RequeueAfter: tick / 20}, nil
	case err != nil:
		return reconcile.Result{}, err
	case r.lobby.has(request):
		return reconcile.Result{}, nil
	}
	return reconcile.Result{RequeueAfter: max(tick, plan.Rest(&migration.Status))}, nil
}

// unsettled reads a migration from the API server, or returns nil if nothing is left to do.
func (r *Reconciler) unsettled(ctx context.Context, request reconcile.Request) (migration *v1alpha1.PodMigration, err error) {
	for _, reader := range []client.Reader{r.cache, r.api} {
		migration = &v1alpha1.PodMigration{}
		if err := reader.Get(ctx, request.NamespacedName, migration); err != nil {
			return nil, client.IgnoreNotFound(err)
		}
		if migration.Status.Over() && !controllerutil.ContainsFinalizer(migration, v1alpha1.Finalizer) {
			return nil, nil
		}
	}
	return migration, nil
}

func (r *Reconciler) advance(ctx context.Context, request reconcile.Request, migration *v1alpha1.PodMigration) error {
	if migration.Status.Over() {
		return r.settle(ctx, migration)
	}
	if !migration.Spec.DryRun && migration.DeletionTimestamp == nil {
		if err := r.markUnfinished(ctx, migration, true); err != nil {
			return err
		}
	}
	if migration.Status.SourcePodUID != "" && !migration.Spec.DryRun {
		r.watch(request, migration.Spec.PodName, migration.Status.TargetPod, migration.Status.Ledger.Sequence.PreviousPod)
	}
	if migration.Status.Phase == v1alpha1.PhasePending || plan.Forecasts(migration) {
		pod := migration.Namespace + "/" + migration.Spec.PodName
		if migration.Spec.AfterDeletion {
			pod = migration.Namespace // Two deleted pods must not find the same successor.
		} else if drain := metav1.GetControllerOfNoCopy(migration); drain != nil && migration.Spec.DryRun {
			pod = string(drain.UID) // Nor two pods of a drain the same room.
		}
		r.podLocks.LockKey(pod)
		defer r.podLocks.UnlockKey(pod) //nolint:errcheck // A hashed mutex returns no error.
	}

	err := r.step(ctx, migration)
	if err != nil && !apierrors.IsConflict(err) && migration.Status.Phase != "" {
		return errors.Join(err, r.store(ctx, migration, plan.Stalled(migration, time.Now(), err).Status))
	}
	return err
}

// settle removes what a migration that has ended still holds, and then its finalizer.
func (r *Reconciler) settle(ctx context.Context, migration *v1alpha1.PodMigration) error {
	// The ledger forgets the template of an earlier attempt, and one that a standby has outgrown.
	if status := &migration.Status; status.Ledger.Sequence.Template != "" || status.Attempt > 1 || migration.Spec.Standby != "" {
		if err := deleteTemplate(ctx, r.api, migration); err != nil {
			return err
		}
	}
	if migration.Status.Delegates() {
		return cmp.Or(endEviction(ctx, r.api, migration), r.markUnfinished(ctx, migration, false))
	} else if awaits, err := awaitsCaller(ctx, r.api, migration); awaits || err != nil {
		return err
	}
	released, err := r.tokens.Release(ctx, migration)
	if err := errors.Join(err, dismissHerald(ctx, r.api, migration), r.addresses.Follow(ctx, migration), endEviction(ctx, r.api, migration), r.storing.settle(ctx, migration)); err != nil || !released {
		return err
	}
	return r.markUnfinished(ctx, migration, false)
}

// step takes one decision, and those that follow from the answer to its action.
func (r *Reconciler) step(ctx context.Context, migration *v1alpha1.PodMigration) error {
	world, err := r.observe(ctx, migration)
	if err == nil && world.Source != nil && plan.Forecasts(migration) {
		err = r.findRoom(ctx, &world)
	}
	if err != nil {
		return err
	}
	if err := showEviction(ctx, r.api, migration, world.Source); err != nil {
		return fmt.Errorf("annotate the pod for the descheduler: %w", err)
	}
	stored, err := r.takeTurn(ctx, &world)
	if err != nil {
		return err
	}
	defer stored()
	decision := new(plan.Decide(world))
	if waitsInLine(migration) && changesNothing(world, *decision) {
		r.lobby.enter(world)
	}
	for decision != nil {
		if err := r.store(ctx, migration, decision.Status); err != nil {
			return err
		}
		if migration.Status.Delegates() {
			return nil
		}
		if err := errors.Join(r.addresses.Follow(ctx, migration), r.tokens.Hold(ctx, migration, world.Source)); err != nil {
			return fmt.Errorf("keep the pod's address and token: %w", err)
		}
		taken := decision.Action
		if decision, err = r.act(ctx, world, decision); err != nil {
			return fmt.Errorf("%s: %w", taken, err)
		}
	}
	return nil
}

// store writes the controller's part of the status, if the migration is still as it was read.
func (r *Reconciler) store(ctx context.Context, migration *v1alpha1.PodMigration, status v1alpha1.PodMigrationStatus) error {
	status.Conditions = slices.Clone(migration.Status.Conditions)
	if status.SetConditions(migration.Generation); equality.Semantic.DeepEqual(migration.Status, status) {
		return nil
	}
	next := migration.DeepCopy()
	next.Status = status
	if err := r.api.Status().Patch(ctx, next, client.MergeFromWithOptions(migration, client.MergeFromWithOptimisticLock{})); err != nil {
		return err
	}
	r.announce(ctx, &migration.Status, next)
	*migration = *next
	return nil
}

// markUnfinished sets or removes the finalizer, and the label by which admission finds the reservation.
func (r *Reconciler) markUnfinished(ctx context.Context, migration *v1alpha1.PodMigration, unfinished bool) error {
	before := migration.DeepCopy()
	if unfinished {
		controllerutil.AddFinalizer(migration, v1alpha1.Finalizer)
		metav1.SetMetaDataLabel(&migration.ObjectMeta, v1alpha1.LabelUnfinished, "true")
	} else {
		controllerutil.RemoveFinalizer(migration, v1alpha1.Finalizer)
		delete(migration.Labels, v1alpha1.LabelUnfinished)
	}
	if equality.Semantic.DeepEqual(before.ObjectMeta, migration.ObjectMeta) {
		return nil
	}
	return r.api.Patch(ctx, migration, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
}
