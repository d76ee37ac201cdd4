package identity

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"drover.dev/drover/api/v1alpha1"
)

func TestALaterAttemptThatNeedsNoTokenLetsThePodGo(t *testing.T) {
	for name, next := range map[string]func(*v1alpha1.PodMigrationStatus){
		"a handoff":    func(status *v1alpha1.PodMigrationStatus) { status.Strategy = v1alpha1.StrategyHandoff },
		"a suspension": func(status *v1alpha1.PodMigrationStatus) { status.Ledger.Sequence.KeepName = true },
	} {
		m, pod := copying(v1alpha1.AddressPlan{}), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "old", UID: "old"}}
		m.Status.Ledger.APIClient = true
		tokens := Tokens{fake.NewClientBuilder().WithObjects(pod).Build()}
		held := func() bool {
			require.NoError(t, tokens.Hold(t.Context(), m, pod))
			require.NoError(t, tokens.API.Get(t.Context(), client.ObjectKeyFromObject(pod), pod))
			return len(pod.Finalizers) > 0
		}
		require.True(t, held())
		next(&m.Status)
		require.False(t, held(), name)
	}
}
