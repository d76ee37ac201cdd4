package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// limitPods returns once the quota counts the namespace's pods.
func limitPods(s *Space, most int64) {
	s.Helper()
	quota := &corev1.ResourceQuota{ObjectMeta: metav1.ObjectMeta{Name: "pods"}, Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{corev1.ResourcePods: *resource.NewQuantity(most, resource.DecimalSI)}}}
	s.Create(quota)
	Await(s, quota, "counted", func(quota *corev1.ResourceQuota) bool { return quota.Status.Used.Pods().Value() > 0 })
}

func TestEvictionsTakeTurnsAtAQuotasLastPod(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	s.Create(DeploymentOf(SubjectPod("web", "--memory=1"), 2))
	pods := s.AwaitPods(2)
	limitPods(s, 3)

	for _, pod := range pods {
		require.True(t, apierrors.IsTooManyRequests(s.Evict(pod.Name)))
	}

	for _, pod := range pods {
		assert.Empty(t, s.AwaitPhase(migrationOf(s, &pod), v1alpha1.PhaseSucceeded).Status.Snapshot, "it needed the store")
	}
}

const requiredLabel = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: %[1]s}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  validations:
    - expression: object.metadata.?labels.?app.hasValue()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: %[1]s}
spec: {policyName: %[1]s, validationActions: [Deny]}
`

func TestAPodMovesThoughAPolicyRequiresItsLabels(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod, w, _ := startWithDisk(s, SubjectPod("db"))
	s.Create(DeploymentOf(SubjectPod("web"), 1))
	s.Expose("web")
	web := s.PodOf("web")
	ApplyPolicy(t, fmt.Sprintf(requiredLabel, s.Namespace))
	Eventually(t, func() error {
		_, refused := s.Try("label", "pod", pod.Name, "app-", "--dry-run=server")
		return Expect(refused != nil, "the policy is not in force")
	})

	m, _ := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)
	w.CheckOwnGuarantees(m)
	s.Succeeded(s.BeginAsGiven(handoff(web)), v1alpha1.StrategyHandoff)
}
