package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestKubectlWaitsForAMigrationAndForADrain(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	wait := func(condition, object string) {
		s.Kubectl("wait", "--for=condition="+condition, "--timeout="+Patience.String(), object)
	}

	moving := s.Begin(Live(s.Start(SubjectPod("subject", "--memory=1")), Node2.Name))
	wait("Succeeded", "podmigration/"+moving.Name)
	assert.Equal(t, "Succeeded", s.Kubectl("get", "podmigration", moving.Name, "-o", "jsonpath={.status.phase}"))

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
