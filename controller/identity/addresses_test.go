package identity

import (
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

func copying(plan v1alpha1.AddressPlan) *v1alpha1.PodMigration {
	m := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Name: "move", UID: "move"}, Spec: v1alpha1.PodMigrationSpec{PodName: "old"}}
	m.Status = v1alpha1.PodMigrationStatus{
		Phase: v1alpha1.PhaseCopying, Strategy: v1alpha1.StrategyLive, Ledger: v1alpha1.Ledger{Addresses: plan},
		SourcePodUID: "old", SourceNode: "from", SourceIPs: []string{"10.0.1.2"},
		TargetPodUID: "new", TargetNode: "to", TargetIPs: []string{"fd00::2", "10.0.2.2"}, TargetPod: "new",
	}
	return m
}

func TestANodeCannotClaimAnotherPodsAddress(t *testing.T) {
	assert.Empty(t, toReserve(copying(v1alpha1.AddressPlan{Kept: []string{"10.0.9.9"}})))
}

func TestAnAddressFollowsItsMove(t *testing.T) {
	now := time.Now()
	for name, plan := range map[string]v1alpha1.AddressPlan{"known": {Kept: []string{"10.0.1.2"}}, "passing": {Kept: []string{"10.0.0.2"}, Passing: true}} {
		t.Run(name, func(t *testing.T) {
			m := copying(plan)
			fresh := toReserve(m)
			require.Len(t, fresh, 1)
			kept := fresh[0]

			undone := m.DeepCopy()
			undone.Status.Phase = v1alpha1.PhaseFailed
			assert.False(t, advance(kept.DeepCopy(), undone, now), "a pod that still has the address needs no reservation")

			m.Status.Checkpoint = &v1alpha1.StoredCheckpoint{}
			require.True(t, advance(kept, m, now))
			assert.Empty(t, kept.Spec.To)
			assert.Equal(t, []metav1.OwnerReference{ownerOf(m)}, kept.OwnerReferences)

			m.Status.Phase = v1alpha1.PhaseFinishing
			require.True(t, advance(kept, m, now))
			want := v1alpha1.KeptAddressSpec{Address: "10.0.1.2", FormerPodUID: "old", PodUID: "new", To: "10.0.2.2", Node: "to", Passing: plan.Passing}
			if plan.Passing {
				want.Until = new(metav1.NewTime(now.Add(10 * time.Minute)))
			}
			assert.Equal(t, want, kept.Spec)
			assert.Equal(t, []metav1.OwnerReference{podOwner("new", "new")}, kept.OwnerReferences)
		})
	}
}

func TestAPassingAddressEndsOnTime(t *testing.T) {
	scheme := runtime.NewScheme()
	require.NoError(t, v1alpha1.AddToScheme(scheme))
	kept := &v1alpha1.KeptAddress{ObjectMeta: metav1.ObjectMeta{Name: "10.0.1.2"}, Spec: v1alpha1.KeptAddressSpec{Until: new(metav1.NewTime(time.Now().Add(time.Hour)))}}
	addresses := Addresses{API: fake.NewClientBuilder().WithScheme(scheme).WithObjects(kept).Build()}
	exists := func() bool {
		return addresses.API.Get(t.Context(), client.ObjectKeyFromObject(kept), &v1alpha1.KeptAddress{}) == nil
	}

	result, err := addresses.Reconcile(t.Context(), kept)
	require.NoError(t, err)
	assert.InDelta(t, time.Hour, result.RequeueAfter, float64(time.Minute))
	assert.True(t, exists())

	kept.Spec.Until.Time = time.Now()
	_, err = addresses.Reconcile(t.Context(), kept)
	require.NoError(t, err)
	assert.False(t, exists())
}
