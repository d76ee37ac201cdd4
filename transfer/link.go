package transfer

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"drover.dev/drover/internal/errclass"
)

// How long a link may be down, once that has been noticed, before the attempt is given up.
const (
	// longOutage applies in pre-copy, where waiting saves what has been sent and harms nobody.
	longOutage = 2 * time.Minute
	// shortOutage applies while the pod is frozen, and before the target has answered at all.
	shortOutage = 3 * time.Second
)

const (
	// retryDelay lets gRPC learn of the break that a call has just reported.
	retryDelay = 5 * time.Millisecond
	// maxRejections is how often in a row a chunk is sent again because it arrived corrupt.
	maxRejections = 8
)

// link carries calls over one connection after another.
type link struct {
	*grpc.ClientConn
	longOutage, shortOutage time.Duration

	answered, paused atomic.Bool
	resumptions      atomic.Int32
}

// Repeatable marks a unary call on Client.Conn as safe to make again after a
// broken connection. Others are made once.
type Repeatable struct{ grpc.EmptyCallOption }

// Invoke makes a Repeatable call until it is answered. Such a call shows no progress,
// so a try that outlived the notice of a dead link is taken for it.
func (l *link) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	if !slices.Contains(options, grpc.CallOption(Repeatable{})) {
		return l.ClientConn.Invoke(ctx, method, request, response, options...)
	}
	return l.persist(ctx, func() (bool, error) {
		began := time.Now()
		err := l.ClientConn.Invoke(ctx, method, request, response, options...)
		if err == nil {
			l.answered.Store(true)
		}
		return time.Since(began) > silenceLimit+pingTimeout, err
	})
}

// persist makes one try after another until the outcome is not the link's fault.
// An outage lasts until a try makes progress, so a link that connects and then
// carries nothing is given up like one that is down.
func (l *link) persist(ctx context.Context, try func() (progressed bool, err error)) error {
	var down time.Time
	for rejections := 0; ; l.resumptions.Add(1) {
		progressed, err := try()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if progressed || down.IsZero() {
			down, rejections = time.Now(), 0
		}
		switch status.Code(err) {
		case codes.Unavailable, codes.Canceled:
		case codes.DataLoss:
			if rejections++; rejections > maxRejections {
				return err
			}
		default:
			return err
		}
		allowed := l.shortOutage
		if l.answered.Load() && !l.paused.Load() {
			allowed = l.longOutage
		}
		if l.reconnect(ctx, down.Add(allowed)) {
			continue
		}
		if time.Since(down) < allowed {
			return err
		}
		return errclass.TransferFailed.Errorf("the link to the target's agent was down for %s: %s", allowed, status.Convert(err).Message())
	}
}

// reconnect reports whether the link is up before the deadline.
func (l *link) reconnect(ctx context.Context, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	time.Sleep(retryDelay)
	for ctx.Err() == nil {
		state := l.GetState()
		if state == connectivity.Ready || state == connectivity.Shutdown {
			return state == connectivity.Ready
		}
		l.Connect()
		l.WaitForStateChange(ctx, state)
	}
	return false
}
