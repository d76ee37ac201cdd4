// Package hooks calls a pod's hooks: that of a handoff, and those around a live move.
package hooks

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/netip"
	"time"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/podhttp"
)

const (
	// briefCall is how long one may go on once the handoff has been given up, or the pod deleted.
	briefCall = 10 * time.Second
	// wholeCall leaves the end of one to its context.
	wholeCall = time.Duration(math.MaxInt64)
	// Interval is the wait after a 202.
	Interval = 200 * time.Millisecond
)

// Request is the body of the call.
type Request struct {
	Migration string    `json:"migration"`
	Peer      Peer      `json:"peer"`
	Deadline  time.Time `json:"deadline"`
}

// Peer is the replacement.
type Peer struct {
	Name string `json:"name"`
	IP   string `json:"ip"`
}

// Call asks until the hook answers 200, and returns why if it does not. Once
// stop is closed it makes no new call, but waits a while for the answer to one in flight.
func Call(ctx context.Context, hook v1alpha1.Hook, pod netip.Addr, request Request, callLimit time.Duration, stop <-chan struct{}) error {
	request.Deadline = request.Deadline.UTC()
	ctx, cancel := context.WithDeadline(ctx, request.Deadline)
	defer cancel()
	go func() {
		select {
		case <-stop:
			time.AfterFunc(briefCall, cancel)
		case <-ctx.Done():
		}
	}()
	return post(ctx, hook, pod, request, callLimit, stop)
}

// body is that of any hook's call.
type body interface{ Request | Departure | Arrival }

func post[B body](ctx context.Context, hook v1alpha1.Hook, pod netip.Addr, request B, callLimit time.Duration, stop <-chan struct{}) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	for {
		if done, err := callOnce(ctx, hook, pod, body, callLimit); done || err != nil {
			return err
		}
		select {
		case <-time.After(Interval):
		case <-stop:
			return errors.New("the hook had not finished when the handoff was given up")
		case <-ctx.Done():
			return errors.New("the hook still answered 202 at the deadline")
		}
	}
}

func callOnce(ctx context.Context, hook v1alpha1.Hook, pod netip.Addr, body []byte, limit time.Duration) (done bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	response, err := podhttp.Do(ctx, hook, pod, body)
	if err != nil {
		return false, fmt.Errorf("the hook did not answer: %w", err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusOK || response.StatusCode == http.StatusAccepted {
		return response.StatusCode == http.StatusOK, nil
	}
	return false, fmt.Errorf("the hook answered %d: %q", response.StatusCode, podhttp.Excerpt(response))
}
