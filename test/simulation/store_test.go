package simulation

import (
	"context"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	snapshots "drover.dev/drover/controller/snapshot"
	"drover.dev/drover/kubelet-plugin/depot"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// atStore is a request to the snapshot store.
func (p *program) atStore(ctx context.Context, action string, effect func() error) error {
	return p.try(ctx, action, fails|unanswered, func(fate mishap) (err error) {
		if fate != fails {
			err = effect()
		}
		if fate != 0 {
			return v1alpha1.Problemf(v1alpha1.ReasonStoreFailed, "the store is away")
		}
		return err
	})
}

// keeper is the controller's, without keys.
type keeper struct {
	*snapshots.Keeper
	*program
}

func (keeper) HasStore() bool { return true }

func (keeper) Access(_ context.Context, s *v1alpha1.PodSnapshot, _ *v1alpha1.MigrationNode) (*v1alpha1.StoreAccess, error) {
	return &v1alpha1.StoreAccess{ID: string(s.Spec.ID)}, nil
}

func (k keeper) Verify(ctx context.Context, s *v1alpha1.PodSnapshot) (int64, error) {
	return 0, k.atStore(ctx, "find the snapshot", func() error { return k.missing(string(s.Spec.ID)) })
}

func (k keeper) Authenticate(ctx context.Context, s *v1alpha1.PodSnapshot, _ int32) (int32, error) {
	_, err := k.Verify(ctx, s)
	return 0, err
}

func (w *world) missing(id string) error {
	if w.bucket[id] == nil {
		return v1alpha1.Problemf(v1alpha1.ReasonSnapshotInvalid, "there is no such snapshot")
	}
	return nil
}

// uploader implements source.Depot.
type uploader struct {
	depot.Depot
	from     disk
	uploaded passes
}

func (u *uploader) Begin(ctx context.Context, _ *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	return nil, u.from.atStore(ctx, "open the store", func() error { return nil })
}

func (u *uploader) Upload(ctx context.Context, _ func(string, int64, int64) bool, _ bool) error {
	return u.from.atStore(ctx, "upload the spool", func() error { u.uploaded = maps.Clone(u.from.node.folder(u.from.attempt).spooled); return nil })
}

func (u *uploader) Seal(ctx context.Context) error {
	return u.from.atStore(ctx, "seal the snapshot", func() error { u.from.bucket[u.Access.ID] = u.uploaded; return nil })
}

func (s *staging) Download(ctx context.Context, access v1alpha1.StoreAccess, _ func()) error {
	return s.atStore(ctx, "download the snapshot", func() error {
		f := s.node.folder(s.attempt)
		f.spooled, f.sealed = maps.Clone(s.bucket[access.ID]), true
		return s.missing(access.ID)
	})
}

// userChores resume the pod whenever it is suspended.
func (w *world) userChores() chore {
	i := slices.IndexFunc(w.pods, func(p *pod) bool { return p.object != nil && len(p.object.Spec.SchedulingGates) > 0 })
	if i < 0 || w.api.outages > 0 || w.status.Phase != v1alpha1.PhaseSuspended {
		return chore{}
	}
	return chore{"resume the pod", func() { w.pods[i].change(func(object *corev1.Pod) { object.Spec.SchedulingGates = nil }) }}
}

// restorable reports whether a PodSnapshot has the old pod's last moment.
func (w *world) restorable() bool {
	s := w.api.snapshot
	if s == nil || !s.Status.Ready {
		return false
	}
	stored := w.bucket[string(s.Spec.ID)].snapshot()
	stored[volumePart] = w.flushed
	moment, whole := w.moment(stored)
	return whole && moment == w.old().ranUntil
}

// awaitsANode reports whether the pod is rightly still suspended.
func (w *world) awaitsANode() bool {
	return w.status.Phase == v1alpha1.PhaseSuspended && w.restorable() && !slices.ContainsFunc(w.nodes, func(n *node) bool { return !n.tainted })
}

func TestWithoutFaultsASuspendedPodResumesOnce(t *testing.T) {
	for _, owner := range owners {
		for order := range uint64(10) {
			how := setting{strategy: v1alpha1.StrategyLive, engine: v1alpha1.EngineCRIU, owner: owner, containers: 2, store: v1alpha1.StoreSuspend}
			w := (&world{schedule: schedule{setting: how, order: order}}).run(t)
			require.True(t, w.violations == nil && w.committed() && w.status.Phase == v1alpha1.PhaseSucceeded, w.scenario())
			require.Len(t, w.bucket, 1)
			require.Nil(t, w.api.snapshot)
		}
	}
}
