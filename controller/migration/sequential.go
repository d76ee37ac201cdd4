package migration

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/identity"
	"drover.dev/drover/controller/migration/plan"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/replacement"
)

const templateVersion = 1

// unreserved asks the API server, by a dry run, whether it would still admit a pod that
// the reservation is to keep out. Its policy sees a new status only after a moment.
func unreserved(ctx context.Context, api client.Client, world *observed.World) bool {
	status := &world.Migration.Status
	like := world.Replacement
	if status.Snapshot != "" {
		like = cmp.Or(like, world.Source, world.Template)
	}
	if like == nil || !plan.AwaitsReservation(status) {
		return false
	}
	err := api.Create(ctx, replacement.Intruder(like, status.Reservation, status.Ledger.Owners), client.DryRunAll)
	return err == nil || !strings.Contains(err.Error(), "'"+v1alpha1.ReservationPolicy+"'")
}

// templateOf names where the replacement's spec is kept while no pod has it. Every node
// can read a PodMigration, and a spec may hold secrets. A ControllerRevision cannot be
// edited either, so with its UID in the status nobody can slip another spec in.
func templateOf(owner client.Object) *appsv1.ControllerRevision {
	return &appsv1.ControllerRevision{ObjectMeta: metav1.ObjectMeta{Namespace: owner.GetNamespace(), Name: "drover-" + string(owner.GetUID())}}
}

// putTemplate replaces any revision of that name, and fills in its UID.
func putTemplate(ctx context.Context, api client.Client, revision *appsv1.ControllerRevision, owner metav1.OwnerReference, pod *corev1.Pod) error {
	data, err := json.Marshal(pod)
	if err := errors.Join(err, client.IgnoreNotFound(api.Delete(ctx, revision.DeepCopy()))); err != nil {
		return err
	}
	revision.OwnerReferences, revision.Revision, revision.Data = []metav1.OwnerReference{owner}, templateVersion, runtime.RawExtension{Raw: data}
	return api.Create(ctx, revision)
}

// getTemplate returns nil unless the named revision has that UID.
func getTemplate(ctx context.Context, api client.Reader, named *appsv1.ControllerRevision, uid types.UID) (*corev1.Pod, error) {
	revision, err := get[appsv1.ControllerRevision](ctx, api, named.Namespace, named.Name)
	if revision == nil || revision.UID != uid {
		return nil, err
	} else if revision.Revision != templateVersion {
		return nil, fmt.Errorf("ControllerRevision %s has a pod of version %d, and this release reads version %d", revision.Name, revision.Revision, templateVersion)
	}
	pod := &corev1.Pod{}
	return pod, json.Unmarshal(revision.Data.Raw, pod)
}

func recordTemplate(ctx context.Context, api client.Client, world observed.World, pod *corev1.Pod) (*plan.Decision, error) {
	revision := templateOf(world.Migration)
	err := putTemplate(ctx, api, revision, replacement.Owner(world.Migration), pod)
	if err == nil && world.Migration.Status.Strategy == v1alpha1.StrategyLive && !world.Migration.StandsBy() {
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
func observeReplacing(ctx context.Context, api client.Reader, world *observed.World) error {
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
	if sequence.Template != "" {
		world.Template, err = getTemplate(ctx, api, templateOf(migration), sequence.Template)
	}
	return err
}

// vacate deletes both pods at once, since a live move's pause lasts until they are gone.
func (r *Reconciler) vacate(ctx context.Context, world observed.World, force bool) error {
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

// dismissHerald does not wait for its node, since it has run nothing.
func dismissHerald(ctx context.Context, api client.Client, migration *v1alpha1.PodMigration) error {
	pod, err := get[corev1.Pod](ctx, api, migration.Namespace, migration.Status.Ledger.Herald.Pod)
	if pod == nil || !replacement.MadeFor(pod, migration) {
		return err
	}
	return deletePod(ctx, api, pod, client.GracePeriodSeconds(0))
}
