package guard

import (
	"context"
	"os/exec"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// watch runs a script as the agent, with its output as the pulses, and returns how it ended.
func watch(t *testing.T, script string, silence time.Duration) error {
	agent := exec.CommandContext(t.Context(), "sh", "-c", script)
	pulses, err := agent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, agent.Start())
	AwaitEnd(agent.Process, pulses, silence)
	return agent.Wait()
}

func TestAnAgentThatEndsIsLeftAlone(t *testing.T) {
	assert.NoError(t, watch(t, "echo; echo", time.Hour))
}

func TestAnAgentThatHangsIsKilled(t *testing.T) {
	assert.ErrorContains(t, watch(t, "echo; kill -STOP $$", 50*time.Millisecond), "killed")
}

func TestAGuardSeesOnlyALivingSuccessor(t *testing.T) {
	dir := t.TempDir()
	presence, err := Announce(dir)
	require.NoError(t, err)
	require.NoError(t, AwaitSuccessor(t.Context(), dir))
	_, err = Announce(dir)
	require.ErrorContains(t, err, "another drover-agent")

	require.NoError(t, presence.Close())
	ctx, cancel := context.WithTimeout(t.Context(), 3*successorPoll)
	defer cancel()
	assert.ErrorIs(t, AwaitSuccessor(ctx, dir), context.DeadlineExceeded)
}

func TestAStepIsGivenUpOnlyWithoutProgressAndStuckOnlyIfItGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var watchdog Watchdog
		var sent atomic.Int64
		var givenUp atomic.Bool
		done := watchdog.Watch(Step{Name: "deliver", Limit: time.Minute, Progress: sent.Load, GiveUp: func() { givenUp.Store(true) }})
		for range 5 {
			time.Sleep(50 * time.Second)
			sent.Add(1)
		}
		assert.False(t, givenUp.Load())

		time.Sleep(70 * time.Second)
		assert.True(t, givenUp.Load())
		assert.Empty(t, watchdog.Stuck())
		time.Sleep(Grace)
		assert.Equal(t, "deliver", watchdog.Stuck())

		done()
		synctest.Wait()
		assert.Empty(t, watchdog.Stuck())
	})
}
