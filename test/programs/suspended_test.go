package programs

import (
	"bufio"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	. "drover.dev/drover/test/harness"
	"drover.dev/drover/test/manual"
)

func TestAJupyterKernelIsSuspendedAndResumedWithItsVariables(t *testing.T) {
	s := NewSpace(t)
	template := serverPod(s, jupyterProgram, Lab.Nodes...)
	template.Name, template.Labels["app"] = "notebook", "notebook"
	name, steps := s.Start(template).Name, manual.Blocks(t, "recipes.md", "Notebooks")
	run := func(cell string) string {
		address := AddressOf(s.Pod(name), int(jupyterProgram.port))
		var answer string
		Eventually(t, func() error {
			conn, err := Lab.DialContext(t.Context(), "tcp", address)
			if err != nil {
				return err
			}
			defer func() { require.NoError(t, conn.Close()) }()
			_, _ = fmt.Fprintln(conn, cell)
			answer, err = bufio.NewReader(conn).ReadString('\n')
			return err
		})
		return strings.TrimSpace(answer)
	}
	sum := run("import random; draws = [random.random() for _ in range(10**6)]; sum(draws)")
	require.Regexp(t, `^\d{6}\.\d+$`, sum)

	assert.Regexp(t, "notebook +node1 +Live", s.Type(steps[0]))
	s.StockDrain(Node1, "--pod-selector=app=notebook")
	assert.NotEqual(t, Node1.Name, s.PodOf("notebook").Spec.NodeName)
	assert.Equal(t, sum, run("sum(draws)"))
	s.Type(steps[1])
	assert.Empty(t, s.Pods()[0].Spec.NodeName)
	s.Type(steps[2])

	assert.Equal(t, sum, run("sum(draws)"))
}
