package vm

import (
	"context"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// refit reboots the nodes whose hardware it changes.
func refit(t *testing.T, flags ...string) {
	output, err := exec.CommandContext(context.Background(), "../../bin/lab", append([]string{"up", "--vm"}, flags...)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func TestVMAProgramIsRightOnMoreCPUsAndRefusedALargerXSAVEArea(t *testing.T) {
	requireVMs(t)
	t.Cleanup(func() {
		refit(t, "--cpu=node1=Westmere,+xsave", "--cpu=node2=Westmere,+xsave", "--cpu=node3=Nehalem,+xsave")
	})
	refit(t, "--cpu-count=node1=1,node2=2", "--cpu=node1=SandyBridge", "--cpu=node2=SandyBridge", "--cpu=node3=max")
	require.Equal(t, []string{"1", "2"}, []string{On(t, Node1, "nproc"), On(t, Node2, "nproc")})
	s := NewSpace(t)
	pod := s.Start(s.ResidentPod("smaller", "cpu-table"))
	instances := s.Residents(pod)

	refused := s.FailedWith(s.Begin(Live(pod, Node3.Name)), v1alpha1.ReasonIncompatibleNode)
	assert.Contains(t, refused.Status.Message, "saves its registers in")

	s.CheckResidents(s.Move(pod, Node2.Name), instances)
}
