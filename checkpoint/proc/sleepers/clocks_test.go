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

	assert.WithinRange(t, since, before, time.Now().Add(2*loadStretch+throttle.Suffered(tid)))
}

func TestAWaitIsMeasuredThoughItsPodHasBeenThrottledForLong(t *testing.T) {
	asleep := record{lastWeighed: time.Hour, sleeps: 7, migrations: 3}
	throttled := nap{record: asleep, since: time.Now().Add(24 * time.Hour)}
	stopped := record{lastRan: 25 * time.Hour, lastWeighed: time.Hour + time.Minute, sleeps: 8, migrations: 3}
	assert.Equal(t, time.Minute-loadStretch, throttled.until(stopped))

	elsewhere, woken := stopped, stopped
	elsewhere.migrations++
	woken.sleeps++
	assert.Zero(t, throttled.until(elsewhere), "another CPU has another clock")
	assert.Zero(t, throttled.until(woken), "it is another wait")
}
