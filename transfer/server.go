package transfer

import (
	"context"
	"crypto/ed25519"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

// Receiver is the target's side of one attempt.
type Receiver interface {
	// SourceKey is the key of the only peer that may call it.
	SourceKey() ed25519.PublicKey
	Begin(ctx context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error)
	// Taking ends when the attempt can take no more state. Until then a broken
	// stream waits for its source.
	Taking() context.Context
	// Receive reads one stream, of which it sees only verified bytes, in order.
	// Only a complete one ends in io.EOF.
	Receive(ctx context.Context, part *agentv1.Part, r io.Reader) error
	// Launch starts the restore before the pause. It takes runc's note of each container's standard streams, by container name.
	Launch(ctx context.Context, stdio map[string][]byte) error
	// Restore is called once at most, and only if every Receive has succeeded.
	Restore(ctx context.Context) error
	// Mark ends a round to a standby, and is called only if every Receive has succeeded.
	Mark(ctx context.Context, checkpoint bool) error
	// Pulse says that the source lives.
	Pulse()
	Ask() (verdict Verdict, decided bool)
	Commit(ctx context.Context) (Verdict, error)
	Abort(ctx context.Context, cause *errclass.Error) (Verdict, error)
}

// Receivers holds the attempts whose target this node is.
type Receivers interface {
	// Expects reports whether a peer may get past the TLS handshake, as the
	// source of each of them must.
	Expects(key ed25519.PublicKey) bool
	Find(attempt *agentv1.Attempt) (Receiver, bool)
}

// NewServer returns a server that is ready to Serve.
func NewServer(id *Identity, receivers Receivers) *grpc.Server {
	server := grpc.NewServer(
		grpc.Creds(credentials.NewTLS(id.tlsConfig(receivers.Expects))),
		grpc.MaxRecvMsgSize(maxMessage),
		grpc.ConnectionTimeout(pingTimeout),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval, Timeout: pingTimeout}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
		grpc.StaticStreamWindowSize(flowWindow),
		grpc.StaticConnWindowSize(flowWindow),
		grpc.ReadBufferSize(ioBuffer))
	agentv1.RegisterTargetServer(server, &service{receivers: receivers, sessions: map[attemptKey]*session{}})
	return server
}

type service struct {
	agentv1.UnimplementedTargetServer
	receivers Receivers

	mu       sync.Mutex
	sessions map[attemptKey]*session
}

// CallerKey returns the key of the agent that made a call.
func CallerKey(ctx context.Context) ed25519.PublicKey {
	caller, _ := peer.FromContext(ctx)
	return peerKey(caller.AuthInfo.(credentials.TLSInfo).State)
}

func (s *service) authorize(ctx context.Context, attempt *agentv1.Attempt) (Receiver, error) {
	key := CallerKey(ctx)
	if receiver, ok := s.receivers.Find(attempt); ok && receiver.SourceKey().Equal(key) {
		return receiver, nil
	}
	return nil, status.Error(codes.PermissionDenied, "this node is not the target of such a migration from you")
}

func (s *service) Begin(ctx context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	response, err := receiver.Begin(ctx, request)
	return response, encodeError(err)
}

func (s *service) Launch(ctx context.Context, request *agentv1.LaunchRequest) (*agentv1.LaunchResponse, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	return &agentv1.LaunchResponse{}, encodeError(receiver.Launch(ctx, request.GetStdio()))
}

func (s *service) Restore(ctx context.Context, request *agentv1.RestoreRequest) (*agentv1.RestoreResponse, error) {
	session, err := s.session(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	return &agentv1.RestoreResponse{}, encodeError(session.restore(request.GetStreams()))
}

func (s *service) Mark(ctx context.Context, request *agentv1.MarkRequest) (*agentv1.MarkResponse, error) {
	session, err := s.session(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	return &agentv1.MarkResponse{}, encodeError(session.mark(request.GetStreams(), request.GetCheckpoint()))
}

func (s *service) Pulse(ctx context.Context, request *agentv1.PulseRequest) (*agentv1.PulseResponse, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	receiver.Pulse()
	return &agentv1.PulseResponse{}, nil
}

func (s *service) Ask(ctx context.Context, request *agentv1.AskRequest) (*agentv1.Verdict, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	if verdict, decided := receiver.Ask(); decided {
		return encodeVerdict(verdict, nil)
	}
	return &agentv1.Verdict{}, nil
}

func (s *service) Commit(ctx context.Context, request *agentv1.CommitRequest) (*agentv1.Verdict, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	return encodeVerdict(receiver.Commit(ctx))
}

func (s *service) Abort(ctx context.Context, request *agentv1.AbortRequest) (*agentv1.Verdict, error) {
	receiver, err := s.authorize(ctx, request.GetAttempt())
	if err != nil {
		return nil, err
	}
	return encodeVerdict(receiver.Abort(ctx, decodeProblem(request.GetProblem())))
}

func encodeVerdict(verdict Verdict, err error) (*agentv1.Verdict, error) {
	switch {
	case err != nil:
		return nil, encodeError(err)
	case verdict.Aborted != nil:
		return &agentv1.Verdict{Verdict: &agentv1.Verdict_Aborted{Aborted: encodeProblem(verdict.Aborted)}}, nil
	default:
		return &agentv1.Verdict{Verdict: &agentv1.Verdict_Resumed_{Resumed: &agentv1.Verdict_Resumed{}}}, nil
	}
}
