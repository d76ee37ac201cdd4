package transfer

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
)

func newIdentity(t testing.TB) *Identity {
	t.Helper()
	id, err := LoadIdentity(filepath.Join(t.TempDir(), "key.pem"))
	require.NoError(t, err)
	return id
}

// fakeTarget expects attempt 1 from source, and some other attempt from other.
type fakeTarget struct {
	Receiver
	source, other *Identity
	receive       func(io.Reader) error
	// begin and restore are what those calls do besides succeeding.
	begin, restore func()
	undecided      context.Context
	decide         context.CancelFunc
}

func newFakeTarget(t testing.TB, receive func(io.Reader) error) *fakeTarget {
	f := &fakeTarget{receive: receive, begin: func() {}, restore: func() {}}
	f.undecided, f.decide = context.WithCancel(t.Context())
	return f
}

func (f *fakeTarget) Taking() context.Context       { return f.undecided }
func (f *fakeTarget) Restore(context.Context) error { f.restore(); return nil }

func (f *fakeTarget) Begin(context.Context, *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	f.begin()
	return &agentv1.BeginResponse{}, nil
}

func (f *fakeTarget) Expects(key ed25519.PublicKey) bool {
	return key.Equal(f.source.Public) || key.Equal(f.other.Public)
}
func (f *fakeTarget) Find(a *agentv1.Attempt) (Receiver, bool) { return f, a.GetNumber() == 1 }
func (f *fakeTarget) SourceKey() ed25519.PublicKey             { return f.source.Public }
func (f *fakeTarget) Commit(context.Context) (Verdict, error)  { return Verdict{}, nil }

func (f *fakeTarget) Launch(context.Context, map[string][]byte) error { return nil }

func (f *fakeTarget) Abort(_ context.Context, cause *errclass.Error) (Verdict, error) {
	f.decide()
	return Verdict{Aborted: cause}, nil
}

func (f *fakeTarget) Receive(_ context.Context, _ *agentv1.Part, r io.Reader) error {
	return f.receive(r)
}

func serve(t testing.TB, receive func(io.Reader) error) (*fakeTarget, Peer) {
	t.Helper()
	target, peer, _ := serveOver(t, receive)
	return target, peer
}

func serveOver(t testing.TB, receive func(io.Reader) error) (*fakeTarget, Peer, *wire) {
	t.Helper()
	target, id := newFakeTarget(t, receive), newIdentity(t)
	target.source, target.other = newIdentity(t), newIdentity(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, wire := NewServer(id, target), &wire{Listener: listener}
	go func() { _ = server.Serve(wire) }()
	t.Cleanup(server.Stop)
	return target, Peer{listener.Addr().String(), id.Public}, wire
}

func dial(t testing.TB, id *Identity, peer Peer, attempt int32) *Client {
	t.Helper()
	client, err := Dial(id, peer, &agentv1.Attempt{Number: attempt}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestAStreamArrivesWhole(t *testing.T) {
	var received bytes.Buffer
	target, peer := serve(t, func(r io.Reader) error { _, err := io.Copy(&received, r); return err })
	client := dial(t, target.source, peer, 1)
	data := make([]byte, 3*chunkSize+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)

	require.NoError(t, client.Send(t.Context(), nil, func(w io.Writer) error {
		_, first := w.Write(data[:5])
		_, rest := w.Write(data[5:])
		return errors.Join(first, rest)
	}))
	assert.True(t, bytes.Equal(data, received.Bytes()))
	assert.EqualValues(t, len(data), client.SentBytes())
}

func TestAFailedWriterNeverLooksLikeAnEnd(t *testing.T) {
	reading, ended := make(chan struct{}), make(chan error, 1)
	target, peer := serve(t, func(r io.Reader) error {
		close(reading)
		_, err := io.Copy(io.Discard, r)
		ended <- err
		return err
	})
	broken := errors.New("broken")
	client := dial(t, target.source, peer, 1)
	assert.ErrorIs(t, client.Send(t.Context(), nil, func(io.Writer) error { <-reading; return broken }), broken)
	assert.ErrorContains(t, client.Restore(t.Context()), "incomplete")
	target.decide()
	assert.Error(t, <-ended)
}

func TestTheTargetsProblemReachesASourceThatIsStillWriting(t *testing.T) {
	full := errclass.Class("InsufficientSpace").Errorf("full")
	target, peer := serve(t, func(io.Reader) error { return full })
	err := dial(t, target.source, peer, 1).Send(t.Context(), nil, func(w io.Writer) error {
		_, err := io.CopyN(w, rand.NewChaCha8([32]byte{}), 100*window)
		return err
	})
	assert.Equal(t, full, err)
}

func TestOnlyThePinnedPeersTalk(t *testing.T) {
	target, peer := serve(t, nil)
	verdict, err := dial(t, target.source, peer, 1).Commit(t.Context())
	require.NoError(t, err)
	assert.Nil(t, verdict.Aborted)
	cause := errclass.Class("DumpFailed").Errorf("why")
	verdict, err = dial(t, target.source, peer, 1).Abort(t.Context(), cause)
	require.NoError(t, err)
	assert.Equal(t, cause, verdict.Aborted)

	for name, refused := range map[string]struct {
		client *Client
		cause  string
	}{
		"a stranger":                      {dial(t, newIdentity(t), peer, 1), "the target's agent"},
		"the source of another migration": {dial(t, target.other, peer, 1), "not the target of such a migration"},
		"an attempt that has passed":      {dial(t, target.source, peer, 2), "not the target of such a migration"},
		"a target with another key":       {dial(t, target.source, Peer{peer.Address, target.other.Public}, 1), "key is not the one"},
	} {
		_, err := refused.client.Commit(t.Context())
		assert.ErrorContains(t, err, refused.cause, name)
	}
}

func TestAnIdentityIsKeptAndPrivate(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key.pem")
	first, err := LoadIdentity(path)
	require.NoError(t, err)
	second, err := LoadIdentity(path)
	require.NoError(t, err)
	assert.Equal(t, first.Public, second.Public)
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode())

	require.NoError(t, os.WriteFile(path, []byte("no key"), 0o600))
	_, err = LoadIdentity(path)
	assert.ErrorContains(t, err, "remove it")
}
