package paged

import (
	"context"
	"errors"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// server has pods with numbers for names, in the namespace that is asked for.
type server struct {
	client.WithWatch
	pods, requests, failAt int
}

func (s *server) List(_ context.Context, list client.ObjectList, options ...client.ListOption) error {
	if s.requests++; s.requests == s.failAt {
		return errors.New("lost")
	}
	asked, page := (&client.ListOptions{}).ApplyOptions(options), list.(*corev1.PodList)
	next, _ := strconv.Atoi(asked.Continue)
	for ; next < s.pods && len(page.Items) < int(asked.Limit); next++ {
		page.Items = append(page.Items, corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: asked.Namespace, Name: strconv.Itoa(next)}})
	}
	if next < s.pods {
		page.Continue = strconv.Itoa(next)
	}
	return nil
}

func TestAListComesInPagesAndWhole(t *testing.T) {
	for pods, requests := range map[int]int{0: 1, 500: 1, 1201: 3} {
		s, list := &server{pods: pods}, corev1.PodList{Items: make([]corev1.Pod, 1)}
		require.NoError(t, Client(s).List(t.Context(), &list, client.InNamespace("shop")))
		assert.Equal(t, requests, s.requests)
		require.Len(t, list.Items, pods)
		for i, pod := range list.Items {
			require.Equal(t, "shop/"+strconv.Itoa(i), pod.Namespace+"/"+pod.Name)
		}
	}
	var list corev1.PodList
	require.EqualError(t, Client(&server{pods: 1201, failAt: 2}).List(t.Context(), &list), "lost")
	require.NoError(t, Client(&server{pods: 1201}).List(t.Context(), &list, client.Limit(1)))
	assert.Len(t, list.Items, 1)
}
