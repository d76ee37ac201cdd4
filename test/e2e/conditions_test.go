package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestKubectlWaitsForAMigrationAndForADrain(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	wait := func(condition, object string) {
		s.Kubectl("wait", "--for=condition="+condition, "--timeout="+Patience.String(), object)
	}

	old := SubjectPod("subject", "--memory=1")
	old.Finalizers = []string{KeepFinalizer}
	moving := s.Begin(Live(s.Start(old), Node2.Name))
	wait("Succeeded", "podmigration/"+moving.Name)
	moving = Await(s, moving, "read", func(*Migration) bool { return true })
	assert.Equal(t, v1alpha1.PhaseSucceeded, moving.Status.Phase)
	assert.True(t, meta.IsStatusConditionFalse(moving.Status.Conditions, v1alpha1.ConditionFinished), "the old pod is still there")
	moved := s.Pod(moving.Status.TargetPod)
	assert.True(t, v1alpha1.PodHas(moved, corev1.PodReady))
	onward := Await(s, s.Begin(Live(moved, Node3.Name)), "waiting", func(m *Migration) bool {
		return strings.Contains(m.Status.Message, moving.Name)
	})
	s.Kubectl("patch", "pod", old.Name, "-p", `{"metadata":{"finalizers":null}}`)
	wait("Finished", "podmigration/"+moving.Name)
	s.Succeeded(onward, v1alpha1.StrategyLive)

	failing := s.Begin(Spec{PodName: "nobody"})
	drain := &nodeDrain{Spec: v1alpha1.NodeDrainSpec{NodeName: "nowhere"}}
	drain.Name = s.Namespace
	assert.NoError(t, API.Create(t.Context(), drain))
	defer s.Kubectl("delete", "nodedrain", drain.Name)
	for object, reason := range map[string]string{"podmigration/" + failing.Name: "PodNotFound", "nodedrain/" + drain.Name: "NodeNotFound"} {
		wait("Finished", object)
		assert.Equal(t, "False "+reason, s.Kubectl("get", object, "-o", `jsonpath={.status.conditions[?(@.type=="Succeeded")]['status','reason']}`))
	}
}
