package transfer

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"

	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// Peer is what another agent has published about itself.
type Peer struct {
	Address string            `json:"address"`
	Key     ed25519.PublicKey `json:"key"`
}

// Client is a source's connection to the target of one attempt. Errors of the
// link and of the target are *errclass.Error.
//
// Begin, Send and Restore outlast a broken connection. The commit's calls try
// once, since their caller has other ways to learn the verdict.
type Client struct {
	*link
	target    agentv1.TargetClient
	attempt   *agentv1.Attempt
	bandwidth *Bandwidth
	// trickle is a further limit, for a standby.
	trickle atomic.Pointer[Bandwidth]
	// window is held for each byte that the target has yet to acknowledge.
	window  *semaphore.Weighted
	cost    linkCost
	streams atomic.Uint32
	sent    atomic.Int64
}

// Dial connects to the target of an attempt. The client shares the bandwidth until the pause.
func Dial(id *Identity, peer Peer, attempt *agentv1.Attempt, bandwidth *Bandwidth) (*Client, error) {
	conn, err := Connect(id, peer)
	if err != nil {
		return nil, err
	}
	l := &link{ClientConn: conn, longOutage: longOutage, shortOutage: shortOutage}
	return &Client{link: l, target: agentv1.NewTargetClient(l), attempt: attempt, bandwidth: bandwidth, window: semaphore.NewWeighted(window)}, nil
}

// BeginPause says that the pod is frozen. From then on no byte waits for
// bandwidth, and a link that is down is given up after seconds.
func (c *Client) BeginPause() { c.paused.Store(true) }

// EndPause says that the pod runs on here. It returns when the bandwidth has made up for what was sent meanwhile.
func (c *Client) EndPause(ctx context.Context, sent int64) error {
	c.paused.Store(false)
	for ; sent > 0; sent -= chunkSize {
		if err := c.throttle(ctx, int(min(sent, chunkSize))); err != nil {
			return err
		}
	}
	return nil
}

// Trickle holds the client to a second bandwidth too. Nil ends that.
func (c *Client) Trickle(bandwidth *Bandwidth) { c.trickle.Store(bandwidth) }

func (c *Client) throttle(ctx context.Context, bytes int) error {
	return cmp.Or(c.trickle.Load().take(ctx, bytes), c.bandwidth.take(ctx, bytes))
}

// Mark ends a round to a standby. With checkpoint, what has been sent takes the place of the one that it holds.
func (c *Client) Mark(ctx context.Context, checkpoint bool) error {
	_, err := c.target.Mark(ctx, &agentv1.MarkRequest{Attempt: c.attempt, Streams: c.streams.Load(), Checkpoint: checkpoint}, Repeatable{})
	return decodeError(err)
}

// Pulse tells a standby that this node lives.
func (c *Client) Pulse(ctx context.Context) error {
	_, err := c.target.Pulse(ctx, &agentv1.PulseRequest{Attempt: c.attempt})
	return decodeError(err)
}

// Conn is the link, for the target's other services. See Repeatable.
func (c *Client) Conn() grpc.ClientConnInterface { return c.link }

// SentBytes is the data sent so far, including what was sent again.
func (c *Client) SentBytes() int64 { return c.sent.Load() }

// Resumptions counts the streams and calls that were taken up again after a
// broken connection or a corrupt chunk.
func (c *Client) Resumptions() int32 { return c.resumptions.Load() }

// Begin fills in the request's attempt.
func (c *Client) Begin(ctx context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	request.Attempt = c.attempt
	response, err := c.target.Begin(ctx, request, Repeatable{})
	return response, decodeError(err)
}

// Launch lets the target start its restore.
func (c *Client) Launch(ctx context.Context, stdio map[string][]byte) error {
	_, err := c.target.Launch(ctx, &agentv1.LaunchRequest{Attempt: c.attempt, Stdio: stdio}, Repeatable{})
	return decodeError(err)
}

// Restore returns when the target holds the restored pod frozen. The target
// refuses unless it has applied the whole of every Send.
func (c *Client) Restore(ctx context.Context) error {
	_, err := c.target.Restore(ctx, &agentv1.RestoreRequest{Attempt: c.attempt, Streams: c.streams.Load()}, Repeatable{})
	return decodeError(err)
}

// Ask returns the verdict, if the target has given one. Otherwise it still holds the pod.
func (c *Client) Ask(ctx context.Context) (verdict Verdict, decided bool, err error) {
	answer, err := c.target.Ask(ctx, &agentv1.AskRequest{Attempt: c.attempt})
	if err == nil && answer.GetVerdict() == nil {
		return Verdict{}, false, nil
	}
	verdict, err = decodeVerdict(answer, err)
	return verdict, err == nil, err
}

// Commit says "go". An error leaves the outcome unknown.
func (c *Client) Commit(ctx context.Context) (Verdict, error) {
	return decodeVerdict(c.target.Commit(ctx, &agentv1.CommitRequest{Attempt: c.attempt}))
}

// Abort asks the target to give up. An error leaves the outcome unknown.
func (c *Client) Abort(ctx context.Context, cause *errclass.Error) (Verdict, error) {
	return decodeVerdict(c.target.Abort(ctx, &agentv1.AbortRequest{Attempt: c.attempt, Problem: encodeProblem(cause)}))
}

func decodeVerdict(verdict *agentv1.Verdict, err error) (Verdict, error) {
	switch {
	case err != nil:
		return Verdict{}, decodeError(err)
	case verdict.GetResumed() != nil:
		return Verdict{}, nil
	case verdict.GetAborted() != nil:
		return Verdict{Aborted: decodeProblem(verdict.GetAborted())}, nil
	default:
		return Verdict{}, errors.New("the target's verdict is of an unknown kind")
	}
}
