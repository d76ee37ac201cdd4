package transfer

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

func TestABreakCostsAWindowAtMost(t *testing.T) {
	data := randomBytes(0, 5*window)
	var receives atomic.Int32
	target, peer, wire := serveOver(t, expecting(data, &receives))
	wire.plan([]fault{{after: 4 * window}}, nil)
	client := dial(t, target.source, peer, 1)
	require.NoError(t, client.Send(t.Context(), nil, writing(data)))
	assert.EqualValues(t, 1, client.Resumptions())
	assert.LessOrEqual(t, client.SentBytes(), int64(len(data)+window))
}

func TestBeginAndRestoreOutlastABreakAndRestoreRunsOnce(t *testing.T) {
	target, peer, wire := serveOver(t, nil)
	var restores atomic.Int32
	target.begin, target.restore = sync.OnceFunc(wire.cut), func() { restores.Add(1); wire.cut() }
	client := dial(t, target.source, peer, 1)
	_, err := client.Begin(t.Context(), &agentv1.BeginRequest{})
	require.NoError(t, err)
	require.NoError(t, client.Restore(t.Context()))
	assert.EqualValues(t, 1, restores.Load())
	assert.EqualValues(t, 2, client.Resumptions())
}

func TestOnlyARepeatableCallOfAnotherServiceIsRepeated(t *testing.T) {
	target, peer, wire := serveOver(t, nil)
	var calls atomic.Int32
	target.begin = func() {
		if calls.Add(1) < 3 {
			wire.cut()
		}
	}
	client := dial(t, target.source, peer, 1)
	other, request := agentv1.NewTargetClient(client.Conn()), &agentv1.BeginRequest{Attempt: client.attempt}
	_, err := other.Begin(t.Context(), request)
	require.Error(t, err)
	_, err = other.Begin(t.Context(), request, Repeatable{})
	require.NoError(t, err)
}

func TestAnOutageIsWaitedOutInPrecopyAndNotInThePause(t *testing.T) {
	target, peer, wire := serveOver(t, discarding)
	client := dial(t, target.source, peer, 1)
	require.NoError(t, client.Send(t.Context(), nil, writing(nil)))
	client.shortOutage = 20 * time.Millisecond

	wire.down.Store(true)
	wire.cut()
	time.AfterFunc(10*client.shortOutage, func() { wire.down.Store(false) })
	require.NoError(t, client.Send(t.Context(), nil, writing([]byte("running"))))

	client.BeginPause()
	wire.down.Store(true)
	wire.cut()
	err := client.Send(t.Context(), nil, writing(make([]byte, 2*window)))
	assert.Equal(t, errclass.TransferFailed, errclass.Of(err, "").Class)
	assert.ErrorContains(t, err, "was down for 20ms")
}

func TestALinkThatConnectsButCarriesNoChunkIsGivenUp(t *testing.T) {
	target, peer, wire := serveOver(t, discarding)
	client := dial(t, target.source, peer, 1)
	client.longOutage, client.shortOutage = 200*time.Millisecond, 200*time.Millisecond
	client.target = tampering{client.target, func(frame *agentv1.Frame) []*agentv1.Frame {
		if frame.GetOpening() == nil {
			wire.cut()
		}
		return []*agentv1.Frame{frame}
	}}
	assert.ErrorContains(t, client.Send(t.Context(), nil, writing([]byte("too large"))), "was down")
}

func TestAChunkThatIsAlwaysCorruptFailsTheAttempt(t *testing.T) {
	target, peer := serve(t, discarding)
	target.restore = func() { t.Error("it was restored") }
	client := dial(t, target.source, peer, 1)
	client.target = tampering{client.target, func(frame *agentv1.Frame) []*agentv1.Frame {
		if frame = proto.CloneOf(frame); frame.GetIndex() == 1 {
			frame.Data[7]++
		}
		return []*agentv1.Frame{frame}
	}}
	assert.ErrorContains(t, client.Send(t.Context(), nil, writing(make([]byte, 3*chunkSize))), "a chunk is corrupt")
	assert.ErrorContains(t, client.Restore(t.Context()), "incomplete")
}

func TestNothingIsRestoredWithAStreamMissingOrUnread(t *testing.T) {
	target, peer := serve(t, discarding)
	client := dial(t, target.source, peer, 1)
	client.streams.Add(1)
	assert.ErrorContains(t, client.Restore(t.Context()), "1 streams were sent, 0 arrived")

	target, peer = serve(t, func(io.Reader) error { return nil })
	client = dial(t, target.source, peer, 1)
	assert.ErrorContains(t, client.Send(t.Context(), nil, writing([]byte("more"))), "goes on after the end")
	assert.ErrorContains(t, client.Restore(t.Context()), "1 were not applied")
}

func TestClientsShareABandwidthUntilThePause(t *testing.T) {
	const rate, each = 40 * chunkSize, 5 * chunkSize
	target, peer := serve(t, discarding)
	bandwidth, began := NewBandwidth(rate), time.Now()
	var sending sync.WaitGroup
	for number := range uint32(2) {
		client := dial(t, target.source, peer, 1)
		client.bandwidth = bandwidth
		client.streams.Store(number)
		sending.Go(func() { assert.NoError(t, client.Send(t.Context(), nil, writing(make([]byte, each)))) })
	}
	sending.Wait()
	assert.GreaterOrEqual(t, time.Since(began).Seconds(), float64(2*each-chunkSize)/rate)

	target, peer = serve(t, discarding)
	client := dial(t, target.source, peer, 1)
	client.bandwidth = NewBandwidth(1)
	client.BeginPause()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	assert.NoError(t, client.Send(ctx, nil, writing(make([]byte, each))), "at a byte a second this would take a month")
}

func TestAStandbyIsFedWithinItsOwnBandwidthUntilItIsNeeded(t *testing.T) {
	const rate, each = 40 * chunkSize, 5 * chunkSize
	target, peer := serve(t, discarding)
	client, began := dial(t, target.source, peer, 1), time.Now()
	client.Trickle(NewBandwidth(rate))
	require.NoError(t, client.Send(t.Context(), nil, writing(make([]byte, each))))
	require.NoError(t, client.EndPause(t.Context(), each))
	assert.GreaterOrEqual(t, time.Since(began).Seconds(), float64(2*each-chunkSize)/rate)

	client.Trickle(NewBandwidth(1))
	client.Trickle(nil)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	assert.NoError(t, client.Send(ctx, nil, writing(make([]byte, each))))
}
