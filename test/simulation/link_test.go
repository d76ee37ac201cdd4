package simulation

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/errclass"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/depot"
	"drover.dev/drover/kubelet-plugin/source"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
)

// peer implements source.Peer. Each call tries once, as if the link had stayed down.
type peer struct {
	*agent
	to      *node
	attempt *agentv1.Attempt
	sent    atomic.Int64
}

func (m machine) Dial(record journal.Record) (source.Peer, error) {
	if record.Store != nil {
		return &uploader{Depot: depot.Depot{Access: *record.Store}, from: disk{m.agent, record.Attempt.Number}}, nil
	}
	return &peer{agent: m.agent, to: m.nodeNamed(record.Peer.Address), attempt: &agentv1.Attempt{MigrationUid: migrationUID, Number: record.Attempt.Number}}, nil
}

// answer is the target's to any call.
type answer struct {
	verdict transfer.Verdict
	decided bool
	err     error
}

// handler runs in the target's agent.
type handler func(context.Context, transfer.Receiver) answer

var errLinkDown = v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the link is down")

// call waits for the answer until ctx ends. The target may act on the message later all the same.
func (p *peer) call(ctx context.Context, message string, risks mishap, handle handler) answer {
	answers := make(chan answer, 1)
	reply := func(a answer) { answers <- a }
	lose := func(answer) {}
	err := p.try(ctx, "send "+message, risks, func(fate mishap) error {
		switch {
		case fate == fails || p.node.linkCuts > 0:
			return errLinkDown
		case fate == unanswered:
			p.deliver(message, 0, handle, lose)
			return errLinkDown
		case fate == late:
			p.deliver(message, p.delay, handle, reply)
			return nil
		case fate == repeated:
			p.deliver(message, p.delay, handle, lose)
		}
		p.deliver(message, 0, handle, reply)
		return nil
	})
	got := answer{err: errLinkDown}
	if err == nil {
		select {
		case got = <-answers:
		case <-ctx.Done():
		}
	}
	if errors.Is(got.err, errLinkDown) {
		sleep(ctx, outageDelay)
	} else if got.err != nil {
		got.err = v1alpha1.ProblemOf(got.err, v1alpha1.ReasonTransferFailed)
	}
	return got
}

func (p *peer) deliver(message string, delay time.Duration, handle handler, reply func(answer)) {
	p.after(delay, message+" arrives", func() {
		a := p.to.agent
		if a == nil || p.to.linkCuts > 0 {
			p.soon(func() { reply(answer{err: errLinkDown}) })
			return
		}
		a.start(func() {
			got := answer{err: errLinkDown}
			if receiver, found := a.dispatcher.Target.Find(p.attempt); found {
				got = handle(a.lifetime, receiver)
			}
			if a.dead || p.node.linkCuts+p.to.linkCuts > 0 {
				got = answer{err: errLinkDown}
			}
			reply(got)
		})
	})
}

// tell is for the messages that the transfer delivers at most once.
func (p *peer) tell(ctx context.Context, message string, handle func(context.Context, transfer.Receiver) error) error {
	return p.call(ctx, message, fails|unanswered|late, func(ctx context.Context, r transfer.Receiver) answer { return answer{err: handle(ctx, r)} }).err
}

func (p *peer) Begin(ctx context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	return nil, p.tell(ctx, "the introduction", func(ctx context.Context, r transfer.Receiver) error {
		_, err := r.Begin(ctx, request)
		return err
	})
}

func (p *peer) Send(ctx context.Context, part *agentv1.Part, write func(io.Writer) error) error {
	var pass bytes.Buffer
	if err := write(&pass); err != nil {
		return err
	}
	p.sent.Add(int64(pass.Len()))
	return p.tell(ctx, "a part", func(ctx context.Context, r transfer.Receiver) error { return r.Receive(ctx, part, &pass) })
}

func (p *peer) Launch(ctx context.Context, stdio map[string][]byte) error {
	return p.tell(ctx, "launch", func(ctx context.Context, r transfer.Receiver) error { return r.Launch(ctx, stdio) })
}

func (p *peer) Mark(ctx context.Context, checkpoint bool) error {
	return p.tell(ctx, "a mark", func(ctx context.Context, r transfer.Receiver) error { return r.Mark(ctx, checkpoint) })
}

// Pulse is no step of a schedule, which it would mostly be made of.
func (p *peer) Pulse(context.Context) error {
	if a := p.to.agent; a != nil && !p.dead && p.node.linkCuts+p.to.linkCuts == 0 {
		if receiver, found := a.dispatcher.Target.Find(p.attempt); found {
			receiver.Pulse()
		}
	}
	return nil
}

func (*peer) Trickle(bool) {}

func (*peer) EndPause(context.Context, int64) error { return nil }

func (p *peer) Restore(ctx context.Context) error {
	return p.tell(ctx, "restore", func(ctx context.Context, r transfer.Receiver) error { return r.Restore(ctx) })
}

func (p *peer) Ask(ctx context.Context) (transfer.Verdict, bool, error) {
	got := p.call(ctx, "a question", anyMishap, func(_ context.Context, r transfer.Receiver) (a answer) {
		a.verdict, a.decided = r.Ask()
		return a
	})
	return got.verdict, got.decided, got.err
}

func (p *peer) Commit(ctx context.Context) (transfer.Verdict, error) {
	got := p.call(ctx, "go", anyMishap, func(ctx context.Context, r transfer.Receiver) (a answer) {
		a.verdict, a.err = r.Commit(ctx)
		return a
	})
	return got.verdict, got.err
}

func (p *peer) Abort(ctx context.Context, cause *errclass.Error) (transfer.Verdict, error) {
	_ = p.change("give the attempt up", func() { p.givenUp = p.attempt.GetNumber() })
	got := p.call(ctx, "abort", anyMishap, func(ctx context.Context, r transfer.Receiver) (a answer) {
		a.verdict, a.err = r.Abort(ctx, cause)
		return a
	})
	return got.verdict, got.err
}

func (p *peer) SentBytes() int64 { return p.sent.Load() }

func (*peer) BeginPause() {}

func (*peer) Resumptions() int32 { return 0 }

func (*peer) Conn() grpc.ClientConnInterface { return nil }

func (*peer) Close() error { return nil }
