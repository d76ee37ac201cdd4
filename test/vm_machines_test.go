//go:build vm

package test

import (
	"context"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

// rebuildMachines reboots the nodes whose hardware those flags change.
func rebuildMachines(t *testing.T, flags ...string) {
	t.Helper()
	output, err := exec.CommandContext(context.Background(), "../bin/lab", append([]string{"up", "--vm"}, flags...)...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func TestVMALargerMachineIsMadeToFitOrRefused(t *testing.T) {
	requireVMs(t)
	t.Cleanup(func() { rebuildMachines(t, "--cpu=node3="+lab.VM.CPUs[node3.Name]) })
	rebuildMachines(t, "--cpu-count=node1=1,node2=2", "--cpu=node3=Haswell")
	s := newSpace(t)
	pod := s.start(subjectPod("older", "--memory=1"))
	refused := s.requireRefused(pod, live(pod, node3.Name), v1alpha1.ReasonIncompatibleNode)
	assert.Contains(t, refused.Status.Message, "saves its registers in 832 bytes")

	pod = s.start(s.residentPod("smaller", "cpu-table"))
	instances := s.residents(pod)
	require.Equal(t, "2", on(t, node2, "nproc"))
	s.checkResidents(s.move(pod, node2.Name), instances)
}
