package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc"

	agentv1 "drover.dev/drover/proto/agent/v1"
)

// outbound is a stream at the source, over all its calls. Send's goroutine owns it.
type outbound struct {
	*Client
	opening *agentv1.Opening
	written chan *agentv1.Frame
	// acknowledged counts the chunks that the target has, and pending holds the
	// later ones that have been taken from written.
	acknowledged uint64
	pending      []*agentv1.Frame
	ended        bool
}

// call carries the stream on until the target has applied it, or the call breaks.
func (o *outbound) call(ctx context.Context, seed uint32) (progressed bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := o.target.Stream(ctx)
	if err != nil {
		return false, err
	}
	o.opening.Known = o.acknowledged > 0
	// A Send that fails leaves the cause to Recv.
	_ = stream.Send(&agentv1.Frame{Opening: o.opening, Checksum: seed})
	answers := listen(ctx, stream)

	// What an earlier call sent may have arrived, so the first receipt says where to go on.
	sure := len(o.pending) == 0
	for next := o.acknowledged; ; {
		// Receipts go first, as they free the window, and end a call that has failed.
		next = max(next, o.acknowledged)
		if at := next - o.acknowledged; sure && len(answers) == 0 && at < uint64(len(o.pending)) {
			if err := o.transmit(ctx, stream, o.pending[at]); err != nil {
				return progressed, err
			}
			next++
			continue
		}
		select {
		case <-ctx.Done():
			return progressed, ctx.Err()
		case chunk := <-o.written:
			o.pending, o.ended = append(o.pending, chunk), chunk.GetLast()
		case answer := <-answers:
			if answer.err != nil {
				return progressed, answer.err
			}
			progressed = progressed || answer.GetChunks() > o.acknowledged || len(o.pending) == 0
			if err := o.acknowledge(answer.Receipt); err != nil || answer.GetApplied() {
				return progressed, err
			}
			sure = true
		}
	}
}

func (o *outbound) transmit(ctx context.Context, stream sourceStream, chunk *agentv1.Frame) error {
	if !o.paused.Load() {
		if err := o.throttle(ctx, len(chunk.GetData())); err != nil {
			return err
		}
	}
	switch err := stream.Send(chunk); {
	case err == nil:
		o.sent.Add(int64(len(chunk.GetData())))
	case !errors.Is(err, io.EOF): // The cause of that comes as an answer.
		return err
	}
	return nil
}

func (o *outbound) acknowledge(receipt *agentv1.Receipt) error {
	o.answered.Store(true)
	count, total := receipt.GetChunks(), o.acknowledged+uint64(len(o.pending))
	if count < o.acknowledged || count > total || receipt.GetApplied() && (count < total || !o.ended) {
		return fmt.Errorf("it acknowledged %d chunks of %d, after %d", count, total, o.acknowledged)
	}
	for ; o.acknowledged < count; o.acknowledged++ {
		o.release(o.pending[0])
		o.pending[0], o.pending = nil, o.pending[1:]
	}
	return nil
}

// release may reuse the buffer at once, since gRPC encodes a message before Send returns.
func (o *outbound) release(chunk *agentv1.Frame) {
	if data := chunk.GetData(); data != nil {
		o.window.Release(weight(chunk))
		chunkBuffers.Put((*[chunkSize]byte)(data[:chunkSize]))
	}
}

// discard gives back what a stream that failed holds of the window. Its writer must have ended.
func (o *outbound) discard() {
	for len(o.written) > 0 {
		o.release(<-o.written)
	}
	for _, chunk := range o.pending {
		o.release(chunk)
	}
}

type sourceStream = grpc.BidiStreamingClient[agentv1.Frame, agentv1.Receipt]

type answer struct {
	*agentv1.Receipt
	err error
}

// listen passes on a call's receipts, and then why it ended.
func listen(ctx context.Context, stream sourceStream) <-chan answer {
	answers := make(chan answer, window/chunkSize)
	go func() {
		for err := error(nil); err == nil; {
			var receipt *agentv1.Receipt
			receipt, err = stream.Recv()
			select {
			case answers <- answer{receipt, err}:
			case <-ctx.Done():
				return
			}
		}
	}()
	return answers
}
