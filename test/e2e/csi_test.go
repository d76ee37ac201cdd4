package e2e

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// limitDisks makes a node say that it can attach only so many, until the test ends.
func limitDisks(t *testing.T, node *cluster.Machine, count int32) {
	t.Helper()
	csiNode := &storagev1.CSINode{}
	Eventually(t, func() error {
		err := API.Get(t.Context(), client.ObjectKey{Name: node.Name}, csiNode)
		return errors.Join(err, Expect(len(csiNode.Spec.Drivers) == 1, "the driver has not registered"))
	})
	driver := csiNode.Spec.Drivers[0]
	// A driver's entry cannot be changed, only removed and added.
	set := func(allocatable *storagev1.VolumeNodeResources) {
		driver.Allocatable = allocatable
		for _, drivers := range [][]storagev1.CSINodeDriver{{}, {driver}} {
			before := csiNode.DeepCopy()
			csiNode.Spec.Drivers = drivers
			require.NoError(t, API.Patch(context.Background(), csiNode, client.MergeFrom(before)))
		}
	}
	set(&storagev1.VolumeNodeResources{Count: &count})
	t.Cleanup(func() { set(nil) })
}
