package replacement

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
)

func FuzzOriginOf(f *testing.F) {
	for _, seed := range []string{`{"version":1,"pod":"app","node":"a","cpu":"avx sse"}`, `{"version":2}`, `null`, `{"version":1,"pod":"other"}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "app", Annotations: map[string]string{v1alpha1.AnnotationOrigin: text}}}
		origin, problem := OriginOf(pod, &v1alpha1.MigrationNode{})
		if problem != nil {
			require.Equal(t, v1alpha1.ReasonInvalidAnnotation, problem.Reason)
			return
		}
		origin.record(pod)
		again, problem := OriginOf(pod, &v1alpha1.MigrationNode{})
		require.Nil(t, problem)
		require.Equal(t, origin, again)
	})
}

func TestTheUIDAloneMakesNoReplacement(t *testing.T) {
	migration := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: "move", UID: "uid"}}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{Owner(migration)}}}
	assert.True(t, MadeFor(pod, migration))
	pod.OwnerReferences[0].Kind = "Other"
	assert.False(t, MadeFor(pod, migration))
}
