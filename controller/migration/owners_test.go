package migration

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/plan/observed"
	"drover.dev/drover/controller/replacement"
)

func TestSwapOwnersSurvivesACrashBetweenItsWrites(t *testing.T) {
	for kind, apiVersion := range map[string]string{"ReplicaSet": "apps/v1", "Job": "batch/v1"} {
		t.Run(kind, func(t *testing.T) {
			ctx, start := t.Context(), time.Unix(1e9, 0)
			owners := []metav1.OwnerReference{{APIVersion: apiVersion, Kind: kind, Name: "owner", UID: "owner", Controller: new(true)}}
			var finalizers []string
			if kind == "Job" {
				finalizers = []string{batchv1.JobTrackingFinalizer}
			}
			ownedPod := func(name string, age time.Duration) *corev1.Pod {
				return &corev1.Pod{
					ObjectMeta: metav1.ObjectMeta{
						Name: name, Namespace: "ns", UID: types.UID(name), OwnerReferences: owners, Finalizers: finalizers,
						CreationTimestamp: metav1.NewTime(start.Add(-age)),
					},
					Status: corev1.PodStatus{Phase: corev1.PodRunning},
				}
			}
			migration := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: "move", UID: "move"}}
			migration.Status.Ledger = v1alpha1.Ledger{Owners: owners, Since: metav1.NewMicroTime(start)}
			source := ownedPod("old", time.Hour)
			heir := replacement.Live(migration, source, replacement.Origin{}, nil)

			crash := errors.New("crash")
			owner := metav1.ObjectMeta{Namespace: "ns", Name: "owner"}
			set := &appsv1.ReplicaSet{ObjectMeta: owner, Spec: appsv1.ReplicaSetSpec{Replicas: new(int32(3))}}
			job := &batchv1.Job{ObjectMeta: owner, Spec: batchv1.JobSpec{Parallelism: new(int32(3))}}
			api := fake.NewClientBuilder().WithObjects(set, job, source, heir, ownedPod("sibling", time.Minute)).WithInterceptorFuncs(interceptor.Funcs{
				Patch: func(ctx context.Context, api client.WithWatch, pod client.Object, patch client.Patch, options ...client.PatchOption) error {
					if crash != nil && pod.GetName() == heir.Name {
						return crash
					}
					return api.Patch(ctx, pod, patch, options...)
				},
			}).Build()
			read := func(name string) *corev1.Pod {
				pod, err := get[corev1.Pod](ctx, api, "ns", name)
				require.NoError(t, err)
				return pod
			}
			swap := func() error {
				return (&Reconciler{api: api}).swapOwners(ctx, observed.World{Migration: migration, Source: read("old"), Replacement: read(heir.Name)})
			}

			require.ErrorIs(t, swap(), crash)
			require.Equal(t, []metav1.OwnerReference{replacement.Owner(migration)}, read("old").OwnerReferences)
			require.Empty(t, read("old").Finalizers)

			require.NoError(t, api.Create(ctx, ownedPod("scaled-up", -time.Second)))
			require.ErrorIs(t, swap(), crash)
			require.NotNil(t, read("scaled-up"))

			require.NoError(t, api.Create(ctx, ownedPod("spare", -2*time.Second)))
			crash = nil
			require.NoError(t, swap())
			require.Nil(t, read("spare"))
			require.NotNil(t, read("sibling"))
			require.Equal(t, owners, read(heir.Name).OwnerReferences)
			require.Equal(t, finalizers, read(heir.Name).Finalizers)
		})
	}
}

func TestLeavingServicesLeavesNoNetworkPolicy(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Labels: map[string]string{"app": "a", "role": "r", "tier": "t"}}}
	service := func(selector map[string]string) corev1.Service {
		return corev1.Service{Spec: corev1.ServiceSpec{Selector: selector}}
	}
	services := []corev1.Service{service(nil), service(map[string]string{"app": "a", "tier": "t"}), service(map[string]string{"role": "other"})}
	policy := func(namespace string, selector map[string]string) []networkingv1.NetworkPolicy {
		return []networkingv1.NetworkPolicy{{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace},
			Spec:       networkingv1.NetworkPolicySpec{PodSelector: metav1.LabelSelector{MatchLabels: selector}},
		}}
	}
	require.Equal(t, map[string]string{"app": "a"}, labelsToLeave(pod, services, policy("other", pod.Labels)))
	require.Equal(t, map[string]string{"tier": "t"}, labelsToLeave(pod, services, policy("ns", map[string]string{"app": "a"})))
	require.Empty(t, labelsToLeave(pod, services, policy("ns", pod.Labels)))
}
