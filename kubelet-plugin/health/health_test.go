package health

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheWatchdogIsFedOnlyByALiveAgent(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "notify")
	manager, err := net.ListenPacket("unixgram", socket)
	require.NoError(t, err)
	defer manager.Close()
	next := func(patience time.Duration) string {
		require.NoError(t, manager.SetDeadline(time.Now().Add(patience)))
		message := make([]byte, 64)
		n, _, _ := manager.ReadFrom(message)
		return string(message[:max(n, 0)])
	}
	t.Setenv("NOTIFY_SOCKET", socket)
	t.Setenv("WATCHDOG_USEC", "4000")
	systemd, err := TakeSystemd()
	require.NoError(t, err)
	assert.Empty(t, os.Getenv("NOTIFY_SOCKET"))

	ctx, stop := context.WithCancel(t.Context())
	answers, ended := make(chan struct{}), make(chan error)
	go func() { ended <- systemd.Serve(ctx, func() { <-answers }) }()
	assert.Equal(t, "READY=1", next(time.Minute))
	assert.Empty(t, next(50*time.Millisecond))
	answers <- struct{}{}
	assert.Equal(t, "WATCHDOG=1", next(time.Minute))
	stop()
	close(answers)
	assert.NoError(t, <-ended)
}
