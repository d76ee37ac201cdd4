package migration

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/action"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// Snapshots is a snapshot.Keeper.
type Snapshots interface {
	HasStore() bool
	Create(context.Context, *v1alpha1.PodMigration, *corev1.Pod, *v1alpha1.MigrationNode) (*v1alpha1.PodSnapshot, error)
	Amend(context.Context, *v1alpha1.PodSnapshot, func(*v1alpha1.PodSnapshotStatus)) error
	Access(context.Context, *v1alpha1.PodSnapshot, *v1alpha1.MigrationNode) (*v1alpha1.StoreAccess, error)
	Verify(context.Context, *v1alpha1.PodSnapshot) (bytes int64, err error)
	Authenticate(_ context.Context, _ *v1alpha1.PodSnapshot, from int32) (next int32, err error)
}

// storing is what is observed and done for a pod that goes to the snapshot store, or comes from it.
type storing struct {
	Snapshots
	api client.Client
}

func (s storing) observe(ctx context.Context, world *observed.World) (err error) {
	m := world.Migration
	world.HasStore = s.HasStore()
	if world.Snapshot, err = get[v1alpha1.PodSnapshot](ctx, s.api, m.Namespace, m.Status.Snapshot); world.Snapshot == nil {
		return err
	}
	if m.Status.Phase == v1alpha1.PhasePending || m.Status.Phase == v1alpha1.PhaseReplacing {
		world.Template, err = getTemplate(ctx, s.api, templateOf(world.Snapshot), world.Snapshot.Status.Template)
	}
	if m.Status.Phase == v1alpha1.PhasePending && world.Template != nil {
		world.Twin, err = s.twin(ctx, m, world.Snapshot, world.Template)
	}
	return err
}

// twin knows the stored pod by its host name, which moves and restores keep.
func (s storing) twin(ctx context.Context, m *v1alpha1.PodMigration, stored *v1alpha1.PodSnapshot, template *corev1.Pod) (string, error) {
	var pods corev1.PodList
	err := s.api.List(ctx, &pods, client.InNamespace(m.Namespace), client.MatchingLabels(template.Labels))
	for _, pod := range pods.Items {
		owner, _ := preflight.Controller(pod.OwnerReferences)
		if pod.Name != m.Spec.PodName && owner.UID == stored.Spec.ControllerUID && !preflight.Finished(&pod) && replacement.Hostname(&pod) == template.Spec.Hostname {
			return pod.Name, nil
		}
	}
	return "", err
}

// rival names an earlier migration that has the same pod or the same suspension in hand.
func (s storing) rival(ctx context.Context, world *observed.World) (string, error) {
	m := world.Migration
	var others v1alpha1.PodMigrationList
	err := s.api.List(ctx, &others, client.InNamespace(m.Namespace), client.HasLabels{v1alpha1.LabelUnfinished})
	for _, other := range others.Items {
		once := world.Snapshot != nil && world.Snapshot.Spec.Suspension && other.Status.Snapshot == m.Status.Snapshot
		if other.UID != m.UID && other.Status.Checkpoint != nil && (once || other.Moving() && !yields(&other, m) && other.Spec.PodName == m.Spec.PodName) {
			return other.Name, nil
		}
	}
	return "", err
}

// yields reports whether a pod whose snapshot is refused may get another in its place.
func yields(suspended, to *v1alpha1.PodMigration) bool {
	return to.Spec.FromSnapshot != "" && suspended.Status.Phase == v1alpha1.PhaseSuspended && suspended.Status.Reason == v1alpha1.ReasonSnapshotInvalid
}

// act carries out the actions that only such a pod has.
func (s storing) act(ctx context.Context, world observed.World, decision *plan.Decision) (next *plan.Decision, err error) {
	switch decision.Action {
	case action.OpenSnapshot:
		next, err = s.open(ctx, world, decision.Pod)
	case action.VerifySnapshot:
		next, err = s.verify(ctx, world)
	case action.KeepSnapshot:
		err = s.Amend(ctx, world.Snapshot, func(status *v1alpha1.PodSnapshotStatus) { status.Ready = true })
	case action.GrantSnapshot:
		// A node that finds no snapshot may only lack the mount, so it is the controller that calls one missing.
		if _, err = s.Verify(ctx, world.Snapshot); err == nil || v1alpha1.ProblemOf(err, "").Reason != v1alpha1.ReasonSnapshotInvalid {
			next, err = s.grant(ctx, world, world.Snapshot, world.Replacement.Spec.NodeName)
		}
	case action.Lend:
		err = patchPod(ctx, s.api, world.Replacement, func(pod *corev1.Pod) { giveToOwners(pod, &world.Migration.Status.Ledger) })
	case action.Reclaim:
		err = release(ctx, s.api, world.Migration, world.Replacement)
	case action.Ungate:
		err = patchPod(ctx, s.api, world.Replacement, replacement.Ungate)
	}
	if problem, lasting := errors.AsType[*v1alpha1.Problem](err); lasting {
		return new(plan.Hindered(world, problem)), nil
	}
	return next, err
}

func (s storing) open(ctx context.Context, world observed.World, template *corev1.Pod) (*plan.Decision, error) {
	node := world.Migration.Status.SourceNode
	created, err := s.Create(ctx, world.Migration, world.Source, world.Cluster.Agents[node])
	if err == nil {
		revision := templateOf(created)
		owner := metav1.OwnerReference{APIVersion: v1alpha1.GroupVersion.String(), Kind: "PodSnapshot", Name: created.Name, UID: created.UID}
		if err = putTemplate(ctx, s.api, revision, owner, template); err == nil {
			err = s.Amend(ctx, created, func(status *v1alpha1.PodSnapshotStatus) { status.Template = revision.UID })
		}
	}
	if problem := replacement.Rejection(err); problem != nil {
		return nil, problem
	} else if err != nil {
		return nil, err
	}
	return s.grant(ctx, world, created, node)
}

func (s storing) grant(ctx context.Context, world observed.World, stored *v1alpha1.PodSnapshot, node string) (*plan.Decision, error) {
	access, err := s.Access(ctx, stored, world.Cluster.Agents[node])
	return new(plan.Granted(world, access)), err
}

func (s storing) verify(ctx context.Context, world observed.World) (*plan.Decision, error) {
	if m := world.Migration; m.Spec.FromSnapshot != "" && world.Source != nil {
		next, err := s.Authenticate(ctx, world.Snapshot, m.Status.Ledger.Storing.ReadPacks)
		return new(plan.Authenticated(world, next)), err
	}
	bytes, err := s.Verify(ctx, world.Snapshot)
	if err == nil && !world.Snapshot.Status.Ready {
		err = s.Amend(ctx, world.Snapshot, func(status *v1alpha1.PodSnapshotStatus) {
			status.Bytes, status.UploadedBytes = bytes, world.Migration.Status.CurrentSource().UploadedBytes
		})
	}
	return new(plan.Verified(world)), err
}

// settle deletes the snapshot of a suspension that has resumed, which is thus restored once.
func (s storing) settle(ctx context.Context, m *v1alpha1.PodMigration) error {
	if !m.Status.FromStore() || m.Status.Phase != v1alpha1.PhaseSucceeded {
		return nil
	}
	used, err := get[v1alpha1.PodSnapshot](ctx, s.api, m.Namespace, m.Status.Snapshot)
	if used == nil || !used.Spec.Suspension {
		return err
	}
	return client.IgnoreNotFound(s.api.Delete(ctx, used))
}
