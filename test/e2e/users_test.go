package e2e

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
	. "drover.dev/drover/test/harness"
)

// dryRunAs returns a client with that identity, whose writes are judged and not stored.
func dryRunAs(t *testing.T, user string, groups ...string) client.Client {
	config, err := Lab.RESTConfig()
	require.NoError(t, err)
	config.Impersonate = rest.ImpersonationConfig{UserName: user, Groups: append(groups, "system:authenticated")}
	as, err := client.New(config, client.Options{Scheme: Scheme, DryRun: new(true)})
	require.NoError(t, err)
	return as
}

func TestTheRightToEvictOnePodMovesNoOther(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Kubectl("create", "role", "mover", "--verb=create", "--resource=podmigrations.drover.dev")
	s.Kubectl("create", "role", "evicter", "--verb=create", "--resource=pods/eviction", "--resource-name=mine")
	for _, role := range []string{"mover", "evicter"} {
		s.Kubectl("create", "rolebinding", role, "--role="+role, "--user=mover")
	}
	user := dryRunAs(t, "mover")
	migrate := func(how Spec) error {
		how.KeepName = new(false)
		return user.Create(t.Context(), &Migration{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "move"}, Spec: how})
	}
	Eventually(t, func() error { return migrate(Spec{PodName: "mine"}) })
	assert.ErrorContains(t, migrate(Spec{PodName: "theirs"}), "only someone who may evict")
	assert.ErrorContains(t, migrate(Spec{PodName: "theirs", DryRun: true}), "only someone who may evict")
	assert.ErrorContains(t, migrate(Spec{PodName: "theirs", Store: v1alpha1.StoreSnapshot}), "only someone who may evict")
	assert.ErrorContains(t, migrate(Spec{PodName: "mine", FromSnapshot: "any"}), "only someone who may create pods")

	node := dryRunAs(t, "system:node:"+Node1.Name, "system:nodes")
	for refusal, how := range map[string]Spec{"no handoff": {AfterDeletion: true}, "takes its settings from its pod": {Standby: v1alpha1.StandbyWarm}} {
		how.PodName, how.Store = "theirs", v1alpha1.StoreSnapshot
		assert.ErrorContains(t, node.Create(t.Context(), &Migration{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "move"}, Spec: how}), refusal)
	}
}

func TestAnEditorCannotSupplyTheReplacement(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	s.Kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
	editor := dryRunAs(t, "editor")
	m := s.AwaitPhase(s.Begin(Spec{PodName: "absent", DryRun: true}), v1alpha1.PhaseFailed)
	pod := SubjectPod("pretender")
	pod.Namespace, pod.Spec.NodeName, pod.Spec.SchedulerName = s.Namespace, "", "none"
	Eventually(t, func() error { return editor.Create(t.Context(), pod.DeepCopy()) })

	claiming := pod.DeepCopy()
	claiming.OwnerReferences = []metav1.OwnerReference{replacement.Owner(m)}
	Eventually(t, func() error {
		err := editor.Create(t.Context(), claiming.DeepCopy())
		return Expect(err != nil && strings.Contains(err.Error(), "only drover-controller may give"), "%v", err)
	})
	s.Create(pod)
	pod.OwnerReferences = claiming.OwnerReferences
	assert.ErrorContains(t, editor.Update(t.Context(), pod), "only drover-controller may give")

	m.Status.TargetPodUID = pod.UID
	assert.ErrorContains(t, editor.Status().Update(t.Context(), m), "forbidden")
}

func TestANodeCannotPublishAKeyForAnother(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	node := dryRunAs(t, "system:node:"+Node1.Name, "system:nodes")
	own, other := s.AwaitSelfTest(Node1, metav1.ConditionTrue), s.AwaitSelfTest(Node2, metav1.ConditionTrue)
	other.Status.PublicKey = own.Status.PublicKey
	assert.ErrorContains(t, node.Update(t.Context(), other), "only its own MigrationNode")
	assert.ErrorContains(t, node.Delete(t.Context(), other), "forbidden")
	unborn := &v1alpha1.MigrationNode{ObjectMeta: metav1.ObjectMeta{Name: "node9"}, Status: own.Status}
	assert.ErrorContains(t, node.Create(t.Context(), unborn), "only its own MigrationNode")
}

func TestNamingANodeBypassesNoConstraint(t *testing.T) {
	s := NewSpace(t)
	s.Kubectl("taint", "node", Node3.Name, "reserved=true:NoSchedule")
	t.Cleanup(func() {
		assert.NoError(t, Lab.Kubectl(context.Background(), "taint", "node", Node3.Name, "reserved-").Run())
	})

	selective, affine := SubjectPod("selective", "--memory=1"), SubjectPod("affine", "--memory=1")
	selective.Spec.NodeSelector = map[string]string{corev1.LabelHostname: Node1.Name}
	affine.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{}, {
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpNotIn, Values: []string{Node2.Name}}},
		}}},
	}}
	attempts := []struct {
		pod             *corev1.Pod
		target, refusal string
	}{
		{selective, Node2.Name, "affinity/selector"},
		{affine, Node2.Name, "affinity/selector"},
		{SubjectPod("intolerant", "--memory=1"), Node3.Name, "untolerated taint"},
	}
	for _, a := range attempts {
		s.Create(a.pod)
	}
	s.AwaitPods(len(attempts))
	for _, strategy := range []v1alpha1.Strategy{v1alpha1.StrategyAuto, v1alpha1.StrategyHandoff} {
		for _, a := range attempts {
			m := requireRefused(s, s.Pod(a.pod.Name), Spec{PodName: a.pod.Name, TargetNode: a.target, Terms: Terms{Strategy: strategy}}, v1alpha1.ReasonTargetFull)
			assert.Contains(t, m.Status.Message, a.refusal)
			assert.Empty(t, m.Status.TargetNode, "the replacement was given a node")
		}
	}
	s.AwaitPods(len(attempts))
}
