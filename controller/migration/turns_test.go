package migration

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
)

// listing answers each List with the same migrations.
type listing struct {
	client.Client
	items []v1alpha1.PodMigration
}

func (l listing) List(_ context.Context, list client.ObjectList, _ ...client.ListOption) error {
	list.(*v1alpha1.PodMigrationList).Items = l.items
	return nil
}

func TestAStaleCacheGivesNobodyATurn(t *testing.T) {
	unseen := v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{UID: "unseen"}, Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseScheduling}}
	r := &Reconciler{cache: listing{}, api: listing{items: []v1alpha1.PodMigration{unseen}}, turns: turns{clusterLimit: 1}}
	world := observed.World{Migration: &v1alpha1.PodMigration{Status: v1alpha1.PodMigrationStatus{Phase: v1alpha1.PhaseQueued}}}
	stored, err := r.takeTurn(t.Context(), &world)
	require.NoError(t, err)
	require.NotNil(t, world.Wait)
	assert.Equal(t, v1alpha1.ReasonClusterBusy, world.Wait.Reason)
	assert.False(t, r.turns.passing.TryLock(), "another could pass before this decision is stored")
	stored()
	assert.True(t, r.turns.passing.TryLock())
}
