package hooks

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
)

func call(t *testing.T, deadline time.Time, stop <-chan struct{}, hook http.HandlerFunc) error {
	t.Helper()
	server := httptest.NewServer(hook)
	defer server.Close()
	address := netip.MustParseAddrPort(server.Listener.Addr().String())
	return Call(t.Context(), v1alpha1.Hook{Port: address.Port(), Path: "/@elsewhere/hand"}, address.Addr(),
		Request{Migration: "move", Peer: Peer{Name: "new", IP: "10.0.0.9"}, Deadline: deadline}, wholeCall, stop)
}

var farAway = time.Date(2999, 1, 1, 1, 0, 0, 0, time.FixedZone("", 3600))

func TestItAsksAgainAfter202(t *testing.T) {
	var calls atomic.Int32
	require.NoError(t, call(t, farAway, nil, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		assert.Equal(t, "POST /@elsewhere/hand", r.Method+" "+r.URL.Path)
		assert.JSONEq(t, `{"migration": "move", "peer": {"name": "new", "ip": "10.0.0.9"}, "deadline": "2999-01-01T00:00:00Z"}`, string(body))
		if calls.Add(1) < 3 {
			w.WriteHeader(http.StatusAccepted)
		}
	}))
	assert.EqualValues(t, 3, calls.Load())
}

func TestTheDeadlineEndsTheAsking(t *testing.T) {
	err := call(t, time.Now().Add(50*time.Millisecond), nil, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) })
	assert.ErrorContains(t, err, "deadline")
}

func TestAnAnswerInFlightCountsAfterStop(t *testing.T) {
	for status, want := range map[int]assert.ErrorAssertionFunc{http.StatusOK: assert.NoError, http.StatusAccepted: assert.Error, http.StatusNoContent: assert.Error} {
		stop := make(chan struct{})
		want(t, call(t, farAway, stop, func(w http.ResponseWriter, _ *http.Request) {
			close(stop)
			w.WriteHeader(status)
		}), status)
	}
}

func TestAHookMayTakeLongOverOneCall(t *testing.T) {
	t.Parallel()
	require.NoError(t, call(t, farAway, nil, func(http.ResponseWriter, *http.Request) { time.Sleep(briefCall + time.Second) }))
}

func TestASilentHookIsLeftAfterStop(t *testing.T) {
	t.Parallel()
	stop := make(chan struct{})
	assert.ErrorContains(t, call(t, farAway, stop, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadAll(r.Body)
		close(stop)
		<-r.Context().Done()
	}), "did not answer")
}
