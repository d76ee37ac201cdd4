package identity

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// Dependents gives what a pod owns to its replacement, so that the garbage collector spares it.
type Dependents struct {
	API     client.Client
	Catalog *Catalog
}

// Check returns why one of the pod's dependents could not be given away, if that is so and the pod does not allow it.
func (d Dependents) Check(ctx context.Context, pod *corev1.Pod) (*v1alpha1.Problem, error) {
	if allow.Of(pod.Annotations).Has(allow.LostDependents) {
		return nil, nil
	}
	owned, err := d.Catalog.Recent(ctx, pod.Namespace)
	// Objects of one kind mostly meet the same rules, and a pod may have thousands.
	tried := map[string]bool{}
	for _, object := range owned {
		if tried[object.Kind] || !ownedBy(object, pod.UID) {
			continue
		}
		tried[object.Kind] = true
		if err := d.give(ctx, object, pod.UID, podOwner(pod.Name, uuid.NewUUID()), client.DryRunAll); isRefusal(err) {
			return v1alpha1.Problemf(v1alpha1.ReasonDependentNotKept, "The pod owns %s %s, which would be deleted with it: %v", object.Kind, object.Name, err), nil
		} else if client.IgnoreNotFound(err) != nil && !apierrors.IsInvalid(err) {
			return nil, err
		}
	}
	return nil, err
}

// ToMigration is for the time in which no pod may be there to own them.
func (d Dependents) ToMigration(ctx context.Context, m *v1alpha1.PodMigration) error {
	return d.handOver(ctx, m, ownerOf(m), m.Status.SourcePodUID)
}

// ToSource undoes that. If the pod has gone, so do they.
func (d Dependents) ToSource(ctx context.Context, m *v1alpha1.PodMigration) error {
	return d.handOver(ctx, m, sourceOf(m), m.UID)
}

// ToReplacement gives them to the pod that has resumed.
func (d Dependents) ToReplacement(ctx context.Context, m *v1alpha1.PodMigration) error {
	from := []types.UID{m.Status.SourcePodUID}
	if m.Status.Checkpoint != nil || m.Status.Ledger.Shelter != "" {
		from = append(from, m.UID)
	}
	return d.handOver(ctx, m, podOwner(m.Status.TargetPod, m.Status.TargetPodUID), from...)
}

func (d Dependents) handOver(ctx context.Context, m *v1alpha1.PodMigration, to metav1.OwnerReference, owners ...types.UID) error {
	for _, from := range owners {
		if err := d.correctLedgers(ctx, m.Namespace, from, to); err != nil {
			return err
		}
	}
	owned, err := d.Catalog.Now(ctx, m.Namespace)
	own := []types.UID{m.Status.SourcePodUID, m.Status.TargetPodUID, m.Status.Ledger.Sequence.PreviousPodUID, m.Status.Ledger.Sequence.Template}
	for _, object := range owned {
		i := slices.IndexFunc(owners, func(from types.UID) bool { return ownedBy(object, from) })
		if i < 0 || slices.Contains(own, object.UID) || object.Kind == "PodMigration" && object.Name == m.Status.Ledger.Rename.Migration {
			continue
		}
		if refused := client.IgnoreNotFound(d.give(ctx, object, owners[i], to)); isRefusal(refused) {
			// The pod has allowed that, or made it since preflight. Waiting would not help.
			log.FromContext(ctx).Error(refused, "A dependent goes with the old pod", "kind", object.Kind, "name", object.Name)
		} else {
			err = errors.Join(err, refused)
		}
	}
	return err
}

// correctLedgers is for dependent pods that are moving themselves. Their replacements get the owners that are noted there.
func (d Dependents) correctLedgers(ctx context.Context, namespace string, from types.UID, to metav1.OwnerReference) error {
	var moving v1alpha1.PodMigrationList
	err := d.API.List(ctx, &moving, client.InNamespace(namespace), client.HasLabels{v1alpha1.LabelUnfinished})
	for _, other := range moving.Items {
		if patch := ownerPatch("/status/ledger/owners", other.Status.Ledger.Owners, from, to); patch != nil {
			err = errors.Join(err, client.IgnoreNotFound(d.API.Status().Patch(ctx, &other, patch)))
		}
	}
	return err
}

func (d Dependents) give(ctx context.Context, object *metav1.PartialObjectMetadata, from types.UID, to metav1.OwnerReference, options ...client.PatchOption) error {
	return d.API.Patch(ctx, object.DeepCopy(), ownerPatch("/metadata/ownerReferences", object.OwnerReferences, from, to), options...)
}

// ownerPatch returns nil if from is not among the owners. It does not conflict with other changes to the object.
func ownerPatch(path string, owners []metav1.OwnerReference, from types.UID, to metav1.OwnerReference) client.Patch {
	i := slices.IndexFunc(owners, func(owner metav1.OwnerReference) bool { return owner.UID == from })
	if i < 0 {
		return nil
	}
	to.Controller, to.BlockOwnerDeletion = owners[i].Controller, owners[i].BlockOwnerDeletion
	// References always encode.
	before, _ := json.Marshal(owners[i])
	after, _ := json.Marshal(to)
	return client.RawPatch(types.JSONPatchType, fmt.Appendf(nil, `[{"op":"test","path":"%[1]s/%[2]d","value":%[3]s},{"op":"replace","path":"%[1]s/%[2]d","value":%[4]s}]`, path, i, before, after))
}

func ownedBy(object *metav1.PartialObjectMetadata, owner types.UID) bool {
	return slices.ContainsFunc(object.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == owner })
}

// isRefusal leaves out a patch whose test has failed, which the API server calls invalid without naming a cause.
func isRefusal(err error) bool {
	status, answered := errors.AsType[*apierrors.StatusError](err)
	if answered && apierrors.IsInvalid(err) && (status.ErrStatus.Details == nil || len(status.ErrStatus.Details.Causes) == 0) {
		return false
	}
	return replacement.Rejection(err) != nil
}
