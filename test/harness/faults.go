package harness

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/hack/lab/cluster"
)

// Stages of CRIU's work. At both, the pod is frozen and nothing is committed.
const (
	AfterDump    = "post-dump"
	AfterRestore = "post-restore"
)

// AtCRIUStage has the node's real CRIU run a script at that stage, for every pod
// but not for the self-test. If the script fails, so does CRIU. It can keep files
// in /run/stage.
func AtCRIUStage(t *testing.T, node *cluster.Machine, stage, script string) (lift func()) {
	t.Helper()
	On(t, node, `
		mkdir -p /etc/criu /run/stage
		printf '#!/bin/sh\ncase $(readlink -f "$CRTOOLS_IMAGE_DIR") in *self-test*) exit 0;; esac\n[ "$CRTOOLS_SCRIPT_ACTION" = %s ] || exit 0\n%s\n' "$1" "$2" >/usr/local/bin/at-stage
		chmod +x /usr/local/bin/at-stage
		echo 'action-script /usr/local/bin/at-stage' >/etc/criu/default.conf`, stage, script)
	lift = func() { On(t, node, `rm -rf /etc/criu/default.conf /run/stage`) }
	t.Cleanup(lift)
	return lift
}

// stall keeps the next pause from getting past a stage.
type stall struct {
	t    *testing.T
	node *cluster.Machine
	// Lift lets it, and all later ones, go on.
	Lift func()
}

func StallAt(t *testing.T, node *cluster.Machine, stage string) stall {
	t.Helper()
	return stall{t, node, AtCRIUStage(t, node, stage, `: >/run/stage/reached; while [ -e /run/stage/reached ]; do sleep 0.05; done`)}
}

func (s stall) AwaitReached() {
	s.t.Helper()
	Eventually(s.t, func() error {
		_, err := s.node.Run(s.t.Context(), "test", "-e", "/run/stage/reached")
		return err
	})
}

// Restart kills a service, and waits until it is back.
func Restart(t *testing.T, node *cluster.Machine, service string) {
	t.Helper()
	before, err := node.Services.Status(service)
	require.NoError(t, err)
	require.NoError(t, node.Services.Kill(service))
	Eventually(t, func() error {
		now, err := node.Services.Status(service)
		return errors.Join(err, Expect(now.PID != 0 && now.PID != before.PID, "%s has not come back", service))
	})
}

// Stop stops a service until start is called or the test ends.
func Stop(t *testing.T, node *cluster.Machine, service string) (start func()) {
	t.Helper()
	require.NoError(t, node.Services.Stop(service))
	start = sync.OnceFunc(func() { assert.NoError(t, node.Services.Start(service)) })
	t.Cleanup(start)
	return start
}

// Cordon cordons a node until uncordon is called or the test ends.
func Cordon(t *testing.T, node *cluster.Machine) (uncordon func()) {
	t.Helper()
	require.NoError(t, Lab.Kubectl(t.Context(), "cordon", node.Name).Run())
	uncordon = func() { assert.NoError(t, Lab.Kubectl(context.Background(), "uncordon", node.Name).Run()) }
	t.Cleanup(uncordon)
	return uncordon
}

// Unplug cuts a node's cable until plug is called or the test ends.
func (s *Space) Unplug(node *cluster.Machine) (plug func()) {
	s.Helper()
	On(s.T, Lab.ControlPlane, `ip link set "$1" down`, node.Name)
	plug = sync.OnceFunc(func() {
		On(s.T, Lab.ControlPlane, `ip link set "$1" up`, node.Name)
		// Neighbours that were given up on meanwhile would refuse connections for some seconds.
		for _, machine := range Lab.Machines() {
			On(s.T, machine, `ip neigh flush dev eth0`)
		}
	})
	s.Cleanup(plug)
	return plug
}
