package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

const deschedulerPolicy = `
apiVersion: descheduler/v1alpha2
kind: DeschedulerPolicy
maxNoOfPodsToEvictPerNamespace: 1
profiles:
  - name: spread
    pluginConfig:
      - name: RemoveDuplicates
        args: {namespaces: {include: [%s]}}
    plugins:
      balance: {enabled: [RemoveDuplicates]}
`

func TestTheDeschedulerKeepsItsLimitAndRestartsNothing(t *testing.T) {
	Long(t)
	descheduler, err := cache.Descheduler(t.Context())
	require.NoError(t, err)
	s := NewSpace(t)
	policy := filepath.Join(t.TempDir(), "policy.yaml")
	require.NoError(t, os.WriteFile(policy, fmt.Appendf(nil, deschedulerPolicy, s.Namespace), 0o600))
	// Each pass is a new process, as under a CronJob, and knows only what the pods tell it.
	pass := func() (moves []Migration) {
		output, err := Lab.Admin(t.Context(), descheduler, "--client-connection-kubeconfig="+cluster.Kubeconfig, "--policy-config-file="+policy,
			"--feature-gates=EvictionsInBackground=true", "--secure-port=0").CombinedOutput()
		require.NoError(t, err, "%s", output)
		Eventually(t, func() error {
			moves = s.Migrations()
			return Expect(!slices.ContainsFunc(moves, func(m Migration) bool { return m.Status.Phase == "" || m.Status.Phase == v1alpha1.PhasePending }), "a move has not begun")
		})
		return moves
	}
	instances := func() (all []string) {
		for _, pod := range s.AwaitPods(4) {
			assert.Contains(t, pod.Annotations, v1alpha1.AnnotationEvictsInBackground)
			assert.NotContains(t, pod.Annotations, v1alpha1.AnnotationEvictionInProgress)
			all = append(all, s.State(&pod).Instance)
		}
		return all
	}
	uncordon := func() { assert.NoError(t, Lab.Kubectl(context.Background(), "uncordon", Node2.Name, Node3.Name).Run()) }
	t.Cleanup(uncordon)
	s.Kubectl("cordon", Node2.Name, Node3.Name)
	s.Create(DeploymentOf(SubjectPod("web"), 4))
	before := instances()
	uncordon()

	s.Kubectl("annotate", "pods", "--all", v1alpha1.AnnotationEvictsInBackground+"-")
	require.Empty(t, pass(), "it would not have counted pods from before Drover")
	require.True(t, slices.ContainsFunc(s.Pods(), func(pod corev1.Pod) bool {
		return metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationEvictsInBackground)
	}))
	s.Kubectl("annotate", "pods", "--all", "--overwrite", v1alpha1.AnnotationEvictsInBackground+"=")

	require.Len(t, pass(), 1, "two pods are too many on node1, and one may go")
	Eventually(t, func() error {
		moves := pass()
		begun := len(moves)
		moving := slices.DeleteFunc(moves, func(m Migration) bool { return !m.Moving() || m.Status.Retiring() })
		require.LessOrEqual(t, len(moving), 1)
		return Expect(begun >= 2, "the second pod has not been asked to move")
	})

	for _, m := range s.Migrations() {
		assert.Equal(t, v1alpha1.StrategyLive, s.AwaitPhase(&m, v1alpha1.PhaseSucceeded).Status.Strategy)
	}
	assert.ElementsMatch(t, before, instances())
	assert.Len(t, slices.DeleteFunc(s.Pods(), func(pod corev1.Pod) bool { return pod.Spec.NodeName != Node1.Name }), 2)
	assert.Len(t, pass(), 2, "the pods are balanced")
}

// Karpenter is only its resource here. It passes over a pod that selects nodes by field or by host name.
func TestBesideKarpenterAReplacementAvoidsNodesOnlyByDroversLabel(t *testing.T) {
	Long(t)
	s := NewSpace(t)
	definition := filepath.Join(t.TempDir(), "nodepools.yaml")
	require.NoError(t, os.WriteFile(definition, []byte(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nodepools.karpenter.sh}
spec:
  group: karpenter.sh
  scope: Cluster
  names: {kind: NodePool, plural: nodepools}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`), 0o600))
	s.Kubectl("create", "-f", definition)
	t.Cleanup(func() { assert.NoError(t, Lab.Kubectl(context.Background(), "delete", "-f", definition).Run()) })
	Eventually(t, func() error {
		_, err := s.Try("get", "--raw", "/apis/karpenter.sh/v1")
		return err
	})

	pod := SubjectPod("web")
	pod.Annotations = map[string]string{"karpenter.sh/do-not-disrupt": "true"}
	moved := s.Move(s.Start(pod), "")

	assert.Contains(t, s.Kubectl("drover", "check", moved.Name), "karpenter.sh/do-not-disrupt", "its advice comes unasked")
	terms := moved.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	require.Len(t, terms, 1)
	assert.Empty(t, terms[0].MatchFields)
	require.Len(t, terms[0].MatchExpressions, 1)
	assert.Equal(t, []string{v1alpha1.LabelNode, "NotIn"}, []string{terms[0].MatchExpressions[0].Key, string(terms[0].MatchExpressions[0].Operator)})
}
