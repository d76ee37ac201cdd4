package migration

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/identity"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/replacement"
)

const (
	reservationPolicy = "drover-reservation"
	templateVersion   = 1
)

// unreserved asks the API server, by a dry run, whether it would still admit a pod that
// the reservation is to keep out. Its policy sees a new status only after a moment.
func unreserved(ctx context.Context, api client.Client, world *plan.World) bool {
	status := &world.Migration.Status
	if world.Replacement == nil || !plan.AwaitsReservation(status) {
		return false
	}
	err := api.Create(ctx, replacement.Intruder(world.Replacement, status.Reservation, status.Ledger.Owners), client.DryRunAll)
	return err == nil || !strings.Contains(err.Error(), "'"+reservationPolicy+"'")
}

// templateOf names where the replacement's spec is kept while no pod has it. Every node
// can read a PodMigration, and a spec may hold secrets. A ControllerRevision cannot be
// edited either, so with its UID in the status nobody can slip another spec in.
func templateOf(migration *v1alpha1.PodMigration) *appsv1.ControllerRevision {
	return &appsv1.ControllerRevision{ObjectMeta: metav1.ObjectMeta{Namespace: migration.Namespace, Name: "drover-" + string(migration.UID)}}
}

func recordTemplate(ctx context.Context, api client.Client, world plan.World, pod *corev1.Pod) (*plan.Decision, error) {
	data, err := json.Marshal(pod)
	if err := errors.Join(err, deleteTemplate(ctx, api, world.Migration)); err != nil {
		return nil, err
	}
	revision := templateOf(world.Migration)
	revision.OwnerReferences = []metav1.OwnerReference{replacement.Owner(world.Migration)}
	revision.Revision, revision.Data = templateVersion, runtime.RawExtension{Raw: data}
	if err = api.Create(ctx, revision); err == nil && world.Migration.Status.Strategy == v1alpha1.StrategyLive {
		owner := metav1.OwnerReference{APIVersion: appsv1.SchemeGroupVersion.String(), Kind: "ControllerRevision", Name: revision.Name, UID: revision.UID}
		err = identity.KeepEndpoints(ctx, api, world.Migration, world.Source, owner)
	}
	if err != nil {
		if problem := replacement.Rejection(err); problem != nil {
			return new(plan.Rejected(world, problem)), nil
		}
		return nil, err
	}
	return new(plan.Recorded(world, revision.UID)), nil
}

func deleteTemplate(ctx context.Context, api client.Client, migration *v1alpha1.PodMigration) error {
	return client.IgnoreNotFound(api.Delete(ctx, templateOf(migration)))
}

// observeReplacing adds the pod that must go first, and the template of the next.
func observeReplacing(ctx context.Context, api client.Reader, world *plan.World) error {
	migration := world.Migration
	sequence := &migration.Status.Ledger.Sequence
	if migration.Status.TargetPodUID != "" {
		return nil
	}
	previous, err := get[corev1.Pod](ctx, api, migration.Namespace, sequence.PreviousPod)
	if err != nil {
		return err
	}
	if previous != nil && previous.UID == sequence.PreviousPodUID {
		world.Previous = previous
	}
	revision, err := get[appsv1.ControllerRevision](ctx, api, migration.Namespace, templateOf(migration).Name)
	if revision == nil || revision.UID != sequence.Template {
		return err
	}
	world.Template = &corev1.Pod{}
	return json.Unmarshal(revision.Data.Raw, world.Template)
}

// vacate deletes both pods at once, since a live move's pause lasts until they are gone.
func (r *Reconciler) vacate(ctx context.Context, world plan.World, force bool) error {
	source, previous := world.Source, world.Previous
	if source != nil && world.Migration.Status.Checkpoint != nil {
		if err := r.dependents.ToMigration(ctx, world.Migration); err != nil {
			return err
		}
	}
	if source != nil && source.DeletionTimestamp == nil {
		if err := release(ctx, r.api, world.Migration, source); err != nil {
			return err
		}
	}
	remove := func(pod *corev1.Pod, gently ...client.DeleteOption) error {
		switch {
		case pod != nil && force:
			return deletePod(ctx, r.api, pod, client.GracePeriodSeconds(0))
		case pod != nil && pod.DeletionTimestamp == nil:
			return deletePod(ctx, r.api, pod, gently...)
		}
		return nil
	}
	return errors.Join(remove(source), remove(previous, client.GracePeriodSeconds(parkedGraceSeconds)))
}
