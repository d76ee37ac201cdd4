package snapshot

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestRetentionCountsOnlySnapshotsThatCanBeRestored(t *testing.T) {
	now := time.Unix(1e9, 0)
	aged := func(name string, hours int, ready bool) v1alpha1.PodSnapshot {
		return v1alpha1.PodSnapshot{
			ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.NewTime(now.Add(-time.Duration(hours) * time.Hour))}, Status: v1alpha1.PodSnapshotStatus{Ready: ready},
		}
	}
	deleted := aged("deleted", 2, true)
	deleted.DeletionTimestamp = &metav1.Time{}
	suspension := aged("suspension", 9, true)
	suspension.Spec.Suspension = true
	for retention, want := range map[Retention][]string{
		{}:                   {"failed"},
		{Count: 2}:           {"failed", "oldest"},
		{Age: 4 * time.Hour}: {"failed", "older", "oldest"},
	} {
		var names []string
		for _, s := range retention.expired([]v1alpha1.PodSnapshot{aged("oldest", 5, true), aged("failed", 1, false), deleted, suspension, aged("newest", 3, true), aged("older", 4, true)}, now) {
			names = append(names, s.Name)
		}
		assert.Equal(t, want, names, "%+v", retention)
	}
}

func TestAKeyIsBoundToItsClusterNamespaceAndPodInEveryRelease(t *testing.T) {
	cluster := make(clusterKey, 32)
	own := v1alpha1.PodSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: "ns"}, Spec: v1alpha1.PodSnapshotSpec{ID: "id", PodName: "pod", PodUID: "uid"}}
	ref := cluster.ref(&own)
	assert.Equal(t, "daeb27b8350ee41cd2f60c477c9ac980 cca8c7623005dc3724c83dce5ebf2110fe7fd8051c091b2aed3d154935fb9925", fmt.Sprintf("%s %x", ref.Lineage, ref.Key))

	assert.NotEqual(t, ref.Key, append(clusterKey{1}, cluster[1:]...).ref(&own).Key)
	for _, change := range []func(*v1alpha1.PodSnapshot){
		func(s *v1alpha1.PodSnapshot) { s.Namespace = "other" },
		func(s *v1alpha1.PodSnapshot) { s.Spec.PodName = "other" },
		func(s *v1alpha1.PodSnapshot) { s.Spec.PodUID = "other" },
		func(s *v1alpha1.PodSnapshot) { s.Spec.ID = "other" },
	} {
		other := own
		change(&other)
		assert.NotEqual(t, ref.Key, cluster.ref(&other).Key)
	}
}
