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

func TestVMAProgramFromOneCPUIsRightOnTwo(t *testing.T) {
	requireVMs(t)
	t.Cleanup(func() { refit(t) })
	refit(t, "--cpu-count=node1=1,node2=2")
	require.Equal(t, []string{"1", "2"}, []string{On(t, Node1, "nproc"), On(t, Node2, "nproc")})
	s := NewSpace(t)
	pod := s.Start(s.ResidentPod("smaller", "cpu-table"))
	instances := s.Residents(pod)

	s.CheckResidents(s.Move(pod, Node2.Name), instances)
}

func TestVMALargerXSAVEAreaIsRefused(t *testing.T) {
	requireVMs(t)
	t.Cleanup(func() { refit(t, "--cpu=node1=Westmere,+xsave", "--cpu=node2=Westmere,+xsave") })
	refit(t, "--cpu=node1=SandyBridge", "--cpu=node2=max")
	s := NewSpace(t)

	refused := s.FailedWith(s.Begin(Live(s.Start(SubjectPod("smaller")), Node2.Name)), v1alpha1.ReasonIncompatibleNode)

	assert.Contains(t, refused.Status.Message, "saves its registers in")
}
