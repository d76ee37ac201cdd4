package shim

import (
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/proc"
)

func useUpIdleThreads() {
	const count = 32
	var held, ended sync.WaitGroup
	held.Add(count)
	for range count {
		ended.Go(func() { _ = proc.OnSpareThread(func() error { held.Done(); held.Wait(); return nil }) })
	}
	ended.Wait()
}

func TestRuncOutlastsSpareThreads(t *testing.T) {
	parent := newLastingParent(reaper.Default)
	for range 20 {
		cmd := exec.Command("sleep", "1000")
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		exits, err := parent.StartLocked(cmd)
		require.NoError(t, err)
		reaper.Default.Unsubscribe(exits)
		useUpIdleThreads()
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		require.EqualError(t, cmd.Wait(), "signal: terminated")
	}
}
