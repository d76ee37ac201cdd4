package snapshot

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
)

func janitorOf(t *testing.T, objects ...client.Object) Janitor {
	scheme := runtime.NewScheme()
	require.NoError(t, v1alpha1.AddToScheme(scheme))
	api := fake.NewClientBuilder().WithScheme(scheme).WithObjects(objects...).
		WithIndex(&v1alpha1.PodSnapshot{}, v1alpha1.FieldPodName, func(s client.Object) []string { return []string{s.(*v1alpha1.PodSnapshot).Spec.PodName} }).
		WithIndex(&v1alpha1.PodSnapshot{}, v1alpha1.FieldPodUID, func(s client.Object) []string { return []string{string(s.(*v1alpha1.PodSnapshot).Spec.PodUID)} })
	return Janitor{Keeper: &Keeper{API: api.Build()}}
}

func snapshotAged(name string, age time.Duration, ready bool) *v1alpha1.PodSnapshot {
	return &v1alpha1.PodSnapshot{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, CreationTimestamp: metav1.NewTime(time.Now().Add(-age)), Finalizers: []string{v1alpha1.SnapshotFinalizer}},
		Spec:       v1alpha1.PodSnapshotSpec{PodName: "pod", PodUID: "uid"}, Status: v1alpha1.PodSnapshotStatus{Ready: ready},
	}
}

// tend returns when the janitor asks to come back, and leaves s as it is then, if it is still there.
func tend(t *testing.T, j Janitor, s *v1alpha1.PodSnapshot) time.Duration {
	require.NoError(t, j.API.Get(t.Context(), client.ObjectKeyFromObject(s), s))
	result, err := j.Reconcile(t.Context(), s)
	require.NoError(t, err)
	require.NoError(t, client.IgnoreNotFound(j.API.Get(t.Context(), client.ObjectKeyFromObject(s), s)))
	return result.RequeueAfter
}

func TestASnapshotIsLookedAtAgainWhenItHasComeOfAge(t *testing.T) {
	s := snapshotAged("a", time.Hour, true)
	j := janitorOf(t, s)

	j.Retention.Age = 3 * time.Hour
	assert.InDelta(t, 2*time.Hour, tend(t, j, s), float64(time.Minute))
	assert.Nil(t, s.DeletionTimestamp)

	j.Retention.Age = time.Hour
	tend(t, j, s)
	assert.NotNil(t, s.DeletionTimestamp)
}

func TestNothingIsFreedWhileAnotherSnapshotOfThePodIsWritten(t *testing.T) {
	old, written := snapshotAged("old", time.Hour, true), snapshotAged("written", 0, false)
	j, folder := janitorOf(t, old, written), t.TempDir()
	j.URL = "file://" + folder
	pack := filepath.Join(folder, lineage(old), "written-0.pack")
	require.NoError(t, os.Mkdir(filepath.Dir(pack), 0o700))
	require.NoError(t, os.WriteFile(pack, nil, 0o600))
	require.NoError(t, j.API.Delete(t.Context(), old))

	assert.Equal(t, busyInterval, tend(t, j, old))
	assert.FileExists(t, pack)

	require.NoError(t, j.API.Delete(t.Context(), written))
	assert.Zero(t, tend(t, j, old))
	assert.NoFileExists(t, pack)
}
