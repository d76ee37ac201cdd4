package v1alpha1

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestTheOldestPolicyThatSelectsAPodCountsAndThePodsOwnWordWins(t *testing.T) {
	policy := func(namespace, name, app string, created int64) MigrationPolicy {
		return MigrationPolicy{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, CreationTimestamp: metav1.Unix(created, 0)},
			Spec: MigrationPolicySpec{
				Selector: metav1.LabelSelector{MatchLabels: map[string]string{"app": app}},
				Defaults: Defaults{OnEviction: OnEvictionBlock, Standby: StandbyWarm},
			},
		}
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "ns", Labels: map[string]string{"app": "web"}, Annotations: map[string]string{AnnotationStandby: "none"},
	}}
	applied := PolicyFor(pod, []MigrationPolicy{
		policy("other", "a", "web", 1), policy("ns", "b", "db", 1), policy("ns", "c", "web", 3), policy("ns", "e", "web", 2), policy("ns", "d", "web", 2),
	})
	require.Equal(t, "d", applied.Name)

	governed := applied.Govern(pod)
	assert.Equal(t, "block", governed.Labels[LabelOnEviction])
	assert.Equal(t, "none", governed.Annotations[AnnotationStandby])
	assert.NotContains(t, pod.Labels, LabelOnEviction)
}
