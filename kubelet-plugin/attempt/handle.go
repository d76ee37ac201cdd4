package attempt

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/attempt/orders"
	"drover.dev/drover/transfer"
)

// requestTimeout keeps one lost request from holding up a retry.
const requestTimeout = 10 * time.Second

// Cluster is a node's view of the API server.
type Cluster interface {
	// API reads from the API server itself, never from a cache.
	API() client.Client
	// Migration returns from the cache one that gives this node the role, or nil.
	Migration(Role, types.NamespacedName) *v1alpha1.PodMigration
	// Pod returns a pod of this node from the cache, or nil if it has none with that UID.
	Pod(namespace, name string, uid types.UID) *corev1.Pod
	// Await tries done now and after every change, once the caches have synced.
	Await(ctx context.Context, done func() bool) error
}

// Handle is this node's part in one attempt.
type Handle struct {
	ID
	Role    Role
	Cluster Cluster
	// Within is set for the source of a move within this node.
	Within bool
}

// Key is how the journal and the disk know it.
func (h Handle) Key() journal.Key {
	return journal.Key{Migration: h.UID, Number: h.Number, Within: h.Within}
}

// Record returns one that names the attempt, and says nothing else.
func (h Handle) Record() journal.Record {
	return journal.Record{Attempt: h.Key(), Migration: h.Name.Name, Pod: journal.Pod{Namespace: h.Name.Namespace}}
}

// Latest returns the cached PodMigration, whatever its phase and attempt, or nil.
func (h Handle) Latest() *v1alpha1.PodMigration {
	if m := h.Cluster.Migration(h.Role, h.Name); m != nil && m.UID == h.UID {
		return m
	}
	return nil
}

// Current returns the cached PodMigration, or nil if the attempt is over.
func (h Handle) Current() *v1alpha1.PodMigration {
	if m := h.Latest(); orders.Running(m, h.Number) {
		return m
	}
	return nil
}

// Cached returns the object of a pod of this node, or nil.
func (h Handle) Cached(pod journal.Pod) *corev1.Pod {
	return h.Cluster.Pod(pod.Namespace, pod.Name, pod.UID)
}

// Node reads what a node's agent has published.
func (h Handle) Node(ctx context.Context, name string) (*v1alpha1.MigrationNode, transfer.Peer, error) {
	published := &v1alpha1.MigrationNode{}
	err := h.Cluster.API().Get(ctx, client.ObjectKey{Name: name}, published)
	return published, transfer.Peer{Address: published.Status.Address, Key: published.Status.PublicKey}, err
}

// Await waits until the condition holds, and returns the PodMigration. It
// returns nil if the attempt or ctx ends first.
func (h Handle) Await(ctx context.Context, condition func(*v1alpha1.PodMigration) bool) *v1alpha1.PodMigration {
	var m *v1alpha1.PodMigration
	if h.Cluster.Await(ctx, func() bool { m = h.Current(); return m == nil || condition(m) }) != nil {
		return nil
	}
	return m
}

// AwaitOver returns nil once the API server itself says that the attempt is over.
func (h Handle) AwaitOver(ctx context.Context) error {
	return Retry(ctx, "confirm that the attempt is over", func() error {
		h.Await(ctx, func(*v1alpha1.PodMigration) bool { return false })
		return h.confirmOver(ctx)
	})
}

// Over reports whether the API server itself says so now. An empty cache does not.
func (h Handle) Over(ctx context.Context) bool { return h.confirmOver(ctx) == nil }

func (h Handle) confirmOver(ctx context.Context) error {
	m, err := h.Fetch(ctx)
	if orders.Running(m, h.Number) {
		return errRunning
	}
	return err
}

// Fetch reads the PodMigration from the API server itself, or returns nil if it is gone.
func (h Handle) Fetch(ctx context.Context) (*v1alpha1.PodMigration, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	m := &v1alpha1.PodMigration{}
	if err := h.Cluster.API().Get(ctx, h.Name, m); err != nil || m.UID != h.UID {
		return nil, client.IgnoreNotFound(err)
	}
	return m, nil
}

var errRunning = errors.New("the attempt is still running")

// storedPollInterval is for a node that the PodMigration may no longer name, and so cannot watch it.
const storedPollInterval = 500 * time.Millisecond

// AwaitCheckpointUnneeded returns nil once the API server itself says so.
func (h Handle) AwaitCheckpointUnneeded(ctx context.Context) error {
	return wait.PollUntilContextCancel(ctx, storedPollInterval, true, func(ctx context.Context) (bool, error) {
		m, err := h.Fetch(ctx)
		return err == nil && !orders.CheckpointNeeded(m, h.Number), nil
	})
}
