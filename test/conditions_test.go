package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/api/v1alpha1"
)

func TestKubectlWaitsForAMigrationAndForADrain(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	wait := func(condition, object string) {
		s.kubectl("wait", "--for=condition="+condition, "--timeout="+patience.String(), object)
	}

	moving := s.begin(live(s.start(subjectPod("subject", "--memory=1")), node2.Name))
	wait("Succeeded", "podmigration/"+moving.Name)
	assert.Equal(t, "Succeeded", s.kubectl("get", "podmigration", moving.Name, "-o", "jsonpath={.status.phase}"))

	failing := s.begin(spec{PodName: "nobody"})
	drain := &nodeDrain{Spec: v1alpha1.NodeDrainSpec{NodeName: "nowhere"}}
	drain.Name = s.namespace
	assert.NoError(t, api.Create(t.Context(), drain))
	defer s.kubectl("delete", "nodedrain", drain.Name)
	for object, reason := range map[string]string{"podmigration/" + failing.Name: "PodNotFound", "nodedrain/" + drain.Name: "NodeNotFound"} {
		wait("Finished", object)
		assert.Equal(t, "False "+reason, s.kubectl("get", object, "-o", `jsonpath={.status.conditions[?(@.type=="Succeeded")]['status','reason']}`))
	}
}
