package criu

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
)

func TestAContainerThatHasEndedIsNotHeldByAnotherCgroup(t *testing.T) {
	zombie := exec.Command("true")
	require.NoError(t, zombie.Start())
	defer func() { assert.NoError(t, zombie.Wait()) }()
	require.NoError(t, unix.Waitid(unix.P_PID, zombie.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil))
	b := bundle.Bundle(filepath.Join(t.TempDir(), "restored-container"))
	require.NoError(t, os.Mkdir(string(b), 0o700))
	require.NoError(t, os.WriteFile(b.File("init.pid"), fmt.Append(nil, zombie.Process.Pid), 0o600))

	var r Restored
	assert.ErrorIs(t, r.confirmHeld(t.Context(), b), unix.ESRCH)
	assert.Empty(t, r.cgroup, "Discard would kill all that is in it")
}
