package migration

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
)

func TestAStoredPodOfAnUnknownVersionIsNotRead(t *testing.T) {
	ctx, api := t.Context(), fake.NewClientBuilder().Build()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "db", UID: "db"}}
	revision := templateOf(pod)
	require.NoError(t, putTemplate(ctx, api, revision, metav1.OwnerReference{}, pod))
	read, err := getTemplate(ctx, api, revision, revision.UID)
	require.NoError(t, err)
	require.Equal(t, pod, read)

	revision.Revision++
	require.NoError(t, api.Update(ctx, revision))

	_, err = getTemplate(ctx, api, revision, revision.UID)
	require.ErrorContains(t, err, "version 2")
}
