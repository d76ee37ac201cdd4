package e2e

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// hide makes programs of a node fail to start, until show is called or the test ends.
func hide(t *testing.T, node *cluster.Machine, programs ...string) (show func()) {
	for _, program := range programs {
		_, err := node.Run(t.Context(), "mount", "--bind", "/dev/null", program)
		require.NoError(t, err)
	}
	show = sync.OnceFunc(func() {
		_, err := node.Run(context.Background(), "umount", programs...)
		assert.NoError(t, err)
	})
	t.Cleanup(show)
	return show
}

func TestANodeNeedsNoShellAndNoTar(t *testing.T) {
	s := NewSpace(t)
	pod := s.Start(s.FilerPod("bare", "main"))
	f := s.Filers(&pod)[0]
	const describe = "cd /dev; stat -c '%N %A %u %t,%T %Y' zero own own/*; cat own/file"
	before := f.Sh("mkdir -m 1750 /dev/own; echo text >/dev/own/file; mkfifo /dev/own/fifo; " + describe)
	programs := []string{"/usr/bin/dash", "/usr/bin/bash", "/usr/bin/tar", "/usr/bin/gzip"}
	showOnSource, showOnTarget := hide(t, Node1, programs...), hide(t, Node2, programs...)

	m := s.AwaitPhase(s.Begin(Live(pod, Node2.Name)), v1alpha1.PhaseSucceeded)

	showOnSource()
	showOnTarget()
	_, pod = s.Succeeded(m, v1alpha1.StrategyLive)
	assert.Equal(t, before, f.Sh(describe))
}
