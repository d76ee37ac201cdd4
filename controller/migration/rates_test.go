package migration

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRatesHoldForEachNodeAndTheCluster(t *testing.T) {
	r, now := rates{perCluster: 3, perNode: 2}, time.Unix(1e9, 0)
	begin := func(node string) {
		require.Nil(t, r.wait(node, now))
		r.count(node, now)
	}
	begin("a")
	begin("a")
	assert.Contains(t, r.wait("a", now).Message, "--node-moves-per-minute")
	begin("b")
	assert.Contains(t, r.wait("b", now).Message, "(--moves-per-minute)")

	now = now.Add(time.Minute)
	begin("a")
	assert.Len(t, r.nodes, 1, "idle nodes are forgotten")

	r = rates{}
	for range 1000 {
		begin("a")
	}
}
