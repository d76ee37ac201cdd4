//go:build vm

package test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestVMAProgramFromOneCPUIsRightOnTwo(t *testing.T) {
	requireVMs(t)
	// This reboots the nodes whose hardware it changes.
	output, err := exec.CommandContext(t.Context(), "../bin/lab", "up", "--vm", "--cpu-count=node1=1,node2=2").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Equal(t, []string{"1", "2"}, []string{on(t, node1, "nproc"), on(t, node2, "nproc")})

	s := newSpace(t)
	pod := s.start(s.residentPod("smaller", "cpu-table"))
	instances := s.residents(pod)
	s.checkResidents(s.move(pod, node2.Name), instances)
}
