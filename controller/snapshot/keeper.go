// Package snapshot looks after PodSnapshots: their keys, who may use them, and their end.
package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/transfer"
	"drover.dev/drover/transfer/store"
)

const (
	// verifyTimeout is within the time that a frozen pod waits for the controller.
	verifyTimeout = 10 * time.Second
	// readingTurn is how long one migration keeps a worker reading.
	readingTurn = 5 * time.Second
)

// Keeper is the controller's way to the store. An error that wraps a Problem would be the same next time.
type Keeper struct {
	// API reads from the API server.
	API client.Client
	// URL is the store's, or empty if there is none.
	URL string
	// Namespace holds the key.
	Namespace string
}

// HasStore reports whether one is set up.
func (k *Keeper) HasStore() bool { return k.URL != "" }

// Create makes the PodSnapshot that the migration's status names, unless that is done.
func (k *Keeper) Create(ctx context.Context, m *v1alpha1.PodMigration, pod *corev1.Pod, node *v1alpha1.MigrationNode) (*v1alpha1.PodSnapshot, error) {
	owner, _ := preflight.Controller(pod.OwnerReferences)
	report, machine := m.Status.CurrentSource(), &node.Status
	s := &v1alpha1.PodSnapshot{
		ObjectMeta: metav1.ObjectMeta{Namespace: m.Namespace, Name: m.Status.Snapshot, Finalizers: []string{v1alpha1.SnapshotFinalizer}},
		Spec: v1alpha1.PodSnapshotSpec{
			ID: types.UID(fmt.Sprintf("%s-%d", m.UID, m.Status.Attempt)), PodName: pod.Name, PodUID: pod.UID, ControllerUID: owner.UID, Node: node.Name,
			Suspension: m.Status.Ledger.Storing.Mode == v1alpha1.StoreSuspend,
			Needs: v1alpha1.SnapshotNeeds{
				Architecture: machine.Architecture, PageSize: machine.PageSize, CgroupVersion: machine.CgroupVersion, SecurityModule: machine.SecurityModule,
				MemoryBytes: report.MemoryBytes, FileBytes: report.FileBytes, Reliances: report.Reliances,
			},
		},
	}
	if err := client.IgnoreAlreadyExists(k.API.Create(ctx, s)); err != nil {
		return nil, err
	}
	return s, k.API.Get(ctx, client.ObjectKeyFromObject(s), s)
}

// Access lets a node read a snapshot that is ready, or else write it and share with the pod's latest. A
// suspension shares nothing: the node would have to read all that it draws on, and its time may be short.
func (k *Keeper) Access(ctx context.Context, s *v1alpha1.PodSnapshot, node *v1alpha1.MigrationNode) (*v1alpha1.StoreAccess, error) {
	if !k.HasStore() {
		return nil, v1alpha1.NoStore()
	}
	key, err := k.key(ctx, !s.Status.Ready)
	if err != nil {
		return nil, err
	}
	own := key.ref(s)
	access, keys := &v1alpha1.StoreAccess{URL: k.URL, Lineage: own.Lineage, ID: own.ID, MemoryBytes: s.Spec.Needs.MemoryBytes}, own.Key[:]
	if !s.Status.Ready && !s.Spec.Suspension {
		base, err := k.latestBeside(ctx, s)
		if err != nil {
			return nil, err
		} else if base != nil {
			ref := key.ref(base)
			access.BaseID, keys = ref.ID, append(keys, ref.Key[:]...)
		}
	}
	if access.SealedKeys, err = transfer.Seal(node.Status.SealingKey, keys); err != nil {
		return nil, v1alpha1.Problemf(v1alpha1.ReasonNodeNotCapable, "Node %s cannot use the store: %v", node.Name, err)
	}
	return access, nil
}

// lineageOf lists the snapshots of the same pod, s among them.
func (k *Keeper) lineageOf(ctx context.Context, s *v1alpha1.PodSnapshot) ([]v1alpha1.PodSnapshot, error) {
	var list v1alpha1.PodSnapshotList
	err := k.API.List(ctx, &list, client.InNamespace(s.Namespace), client.MatchingFields{v1alpha1.FieldPodUID: string(s.Spec.PodUID)})
	return list.Items, err
}

func (k *Keeper) latestBeside(ctx context.Context, s *v1alpha1.PodSnapshot) (latest *v1alpha1.PodSnapshot, err error) {
	all, err := k.lineageOf(ctx, s)
	for i, other := range all {
		if other.Status.Ready && other.DeletionTimestamp == nil && (latest == nil || latest.CreationTimestamp.Before(&other.CreationTimestamp)) {
			latest = &all[i]
		}
	}
	return latest, err
}

// Verify finds the snapshot in the store as the controller sees it, which a folder that one node has not mounted
// would fail. It returns the snapshot's size.
func (k *Keeper) Verify(ctx context.Context, s *v1alpha1.PodSnapshot) (bytes int64, err error) {
	err = k.withSnapshot(ctx, s, func(found *store.Snapshot) error { bytes = found.Bytes(); return nil })
	if problem, lasting := errors.AsType[*v1alpha1.Problem](err); lasting && !s.Status.Ready {
		return 0, v1alpha1.Problemf(v1alpha1.ReasonStoreFailed, "The controller cannot read what node %s has written: %s", s.Spec.Node, problem.Message)
	}
	return bytes, err
}

// Authenticate reads some seconds' worth of a snapshot, from 0 or from where the last call has ended. It returns that place, or 0 at the end.
func (k *Keeper) Authenticate(ctx context.Context, s *v1alpha1.PodSnapshot, from int32) (next int32, err error) {
	err = k.withSnapshot(ctx, s, func(found *store.Snapshot) error {
		pack, err := found.Authenticate(ctx, int(from), time.Now().Add(readingTurn))
		next = int32(pack)
		return err
	})
	return next, err
}

func (k *Keeper) withSnapshot(ctx context.Context, s *v1alpha1.PodSnapshot, use func(*store.Snapshot) error) error {
	if !k.HasStore() {
		return v1alpha1.NoStore()
	}
	key, err := k.key(ctx, false)
	if err != nil {
		return err
	}
	finding, cancel := context.WithTimeoutCause(ctx, verifyTimeout, errors.New("the store did not answer the controller within "+verifyTimeout.String()))
	defer cancel()
	err = k.withStore(finding, func(bucket *store.Store) error {
		found, err := bucket.Find(finding, key.ref(s))
		if err != nil {
			return err
		}
		return use(found)
	})
	if err != nil {
		return v1alpha1.ProblemOf(err, v1alpha1.ReasonStoreFailed)
	}
	return nil
}

func (k *Keeper) withStore(ctx context.Context, use func(*store.Store) error) error {
	bucket, err := store.Open(ctx, k.URL)
	if err != nil {
		return err
	}
	defer bucket.Close()
	return use(bucket)
}

// Amend changes a PodSnapshot's status.
func (k *Keeper) Amend(ctx context.Context, s *v1alpha1.PodSnapshot, change func(*v1alpha1.PodSnapshotStatus)) error {
	before := s.DeepCopy()
	change(&s.Status)
	return k.API.Patch(ctx, s, client.MergeFrom(before))
}
