package sleepers

import (
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/throttle"
)

func TestAWaitHasAStartThoughTheSchedulerHasForgottenTheLastRun(t *testing.T) {
	before, child := time.Now(), exec.Command("sleep", "3600")
	require.NoError(t, child.Start())
	defer func() { _, _ = child.Process.Kill(), child.Wait() }()
	tid := child.Process.Pid
	require.Eventually(t, func() bool { c, waits := currentCall(tid); return waits && c.number == unix.SYS_CLOCK_NANOSLEEP }, time.Minute, time.Millisecond)
	forgotten := recordOf(tid)
	forgotten.lastRan = 0

	since := schedulerClocks{}.timeOf(tid, forgotten)

	if throttle.Suffered(tid) > longestRepeat {
		assert.Zero(t, since, "this machine's own CPU limit has stopped the clock for too long")
		return
	}
	assert.WithinRange(t, since, before, time.Now().Add(2*loadStretch+longestRepeat))
}
