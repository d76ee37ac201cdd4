//go:build faults || vm

package test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/hack/lab/cluster"
)

// churnWithTracking moves the program between two nodes whose agents find written pages in one way.
func churnWithTracking(t *testing.T, way memory.Tracking) {
	loadChurn(t)
	for _, node := range []*cluster.Machine{node1, node2} {
		withAgentFlags(t, node, "--tracking="+string(way))
	}
	c := startChurn(t, *churnSeed, node1)
	for _, to := range []*cluster.Machine{node2, node1, node2} {
		assert.EqualValues(t, way, c.move(to).Status.Source.Pause.Tracking)
	}
	c.requireExercised()
}
