package test

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/replacement"
)

// dryRunAs returns a client with that identity, whose writes are judged and not stored.
func dryRunAs(t *testing.T, user string, groups ...string) client.Client {
	config, err := lab.RESTConfig()
	require.NoError(t, err)
	config.Impersonate = rest.ImpersonationConfig{UserName: user, Groups: append(groups, "system:authenticated")}
	as, err := client.New(config, client.Options{Scheme: scheme, DryRun: new(true)})
	require.NoError(t, err)
	return as
}

func TestTheRightToEvictOnePodMovesNoOther(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	s.kubectl("create", "role", "mover", "--verb=create", "--resource=podmigrations.drover.dev")
	s.kubectl("create", "role", "evicter", "--verb=create", "--resource=pods/eviction", "--resource-name=mine")
	for _, role := range []string{"mover", "evicter"} {
		s.kubectl("create", "rolebinding", role, "--role="+role, "--user=mover")
	}
	user := dryRunAs(t, "mover")
	migrate := func(how spec) error {
		return user.Create(t.Context(), &migration{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "move"}, Spec: how})
	}
	eventually(t, func() error { return migrate(spec{PodName: "mine"}) })
	assert.ErrorContains(t, migrate(spec{PodName: "theirs"}), "only someone who may evict")
	assert.ErrorContains(t, migrate(spec{PodName: "theirs", DryRun: true}), "only someone who may evict")
}

func TestAnEditorCannotSupplyTheReplacement(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	s.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
	editor := dryRunAs(t, "editor")
	m := s.awaitPhase(s.begin(spec{PodName: "absent", DryRun: true}), v1alpha1.PhaseFailed)
	pod := subjectPod("pretender")
	pod.Namespace, pod.Spec.NodeName, pod.Spec.SchedulerName = s.namespace, "", "none"
	eventually(t, func() error { return editor.Create(t.Context(), pod.DeepCopy()) })

	claiming := pod.DeepCopy()
	claiming.OwnerReferences = []metav1.OwnerReference{replacement.Owner(m)}
	eventually(t, func() error {
		err := editor.Create(t.Context(), claiming.DeepCopy())
		return expect(err != nil && strings.Contains(err.Error(), "only drover-controller may give"), "%v", err)
	})
	s.create(pod)
	pod.OwnerReferences = claiming.OwnerReferences
	assert.ErrorContains(t, editor.Update(t.Context(), pod), "only drover-controller may give")

	m.Status.TargetPodUID = pod.UID
	assert.ErrorContains(t, editor.Status().Update(t.Context(), m), "forbidden")
}

func TestANodeCannotPublishAKeyForAnother(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	node := dryRunAs(t, "system:node:"+node1.Name, "system:nodes")
	own, other := s.awaitSelfTest(node1, metav1.ConditionTrue), s.awaitSelfTest(node2, metav1.ConditionTrue)
	other.Status.PublicKey = own.Status.PublicKey
	assert.ErrorContains(t, node.Update(t.Context(), other), "only its own MigrationNode")
	assert.ErrorContains(t, node.Delete(t.Context(), other), "forbidden")
	unborn := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: "node9"}, Status: own.Status}
	assert.ErrorContains(t, node.Create(t.Context(), unborn), "only its own MigrationNode")
}

func TestNamingANodeBypassesNoConstraint(t *testing.T) {
	s := newSpace(t)
	s.kubectl("taint", "node", node3.Name, "reserved=true:NoSchedule")
	t.Cleanup(func() {
		assert.NoError(t, lab.Kubectl(context.Background(), "taint", "node", node3.Name, "reserved-").Run())
	})

	selective, affine := subjectPod("selective", "--memory=1"), subjectPod("affine", "--memory=1")
	selective.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node1.Name}
	affine.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{}, {
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpNotIn, Values: []string{node2.Name}}},
		}}},
	}}
	attempts := []struct {
		pod             *corev1.Pod
		target, refusal string
	}{
		{selective, node2.Name, "affinity/selector"},
		{affine, node2.Name, "affinity/selector"},
		{subjectPod("intolerant", "--memory=1"), node3.Name, "untolerated taint"},
	}
	for _, a := range attempts {
		s.create(a.pod)
	}
	s.awaitPods(len(attempts))
	for _, strategy := range []v1alpha1.Strategy{v1alpha1.StrategyAuto, v1alpha1.StrategyHandoff} {
		for _, a := range attempts {
			m := s.requireRefused(s.pod(a.pod.Name), spec{PodName: a.pod.Name, TargetNode: a.target, Strategy: strategy}, v1alpha1.ReasonTargetFull)
			assert.Contains(t, m.Status.Message, a.refusal)
			assert.Empty(t, m.Status.TargetNode, "the replacement was given a node")
		}
	}
	s.awaitPods(len(attempts))
}
