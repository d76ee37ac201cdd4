package vm

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	. "drover.dev/drover/test/harness"
)

func TestVMAProgramFromOneCPUIsRightOnTwo(t *testing.T) {
	requireVMs(t)
	// This reboots the nodes whose hardware it changes.
	output, err := exec.CommandContext(t.Context(), "../../bin/lab", "up", "--vm", "--cpu-count=node1=1,node2=2").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, []string{"1", "2"}, []string{On(t, Node1, "nproc"), On(t, Node2, "nproc")})

	s := NewSpace(t)
	pod := s.Start(s.ResidentPod("smaller", "cpu-table"))
	instances := s.Residents(pod)
	s.CheckResidents(s.Move(pod, Node2.Name), instances)
}
