package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	agentv1 "drover.dev/drover/proto/agent/v1"
)

func (s *service) Stream(call grpc.BidiStreamingServer[agentv1.Frame, agentv1.Receipt]) error {
	first, err := call.Recv()
	if err != nil {
		return err
	}
	session, err := s.session(call.Context(), first.GetOpening().GetAttempt())
	if err != nil {
		return err
	}
	in, err := session.open(first)
	if err != nil {
		return err
	}
	return in.serve(call.Recv, call.Send)
}

// inbound is a stream at the target, over all its calls. A call whose connection
// is dead may linger beside its successor: whichever has the next chunk delivers it.
type inbound struct {
	seed   uint32
	chunks chan *agentv1.Frame
	// done is closed when the receiver has returned err.
	done chan struct{}
	err  error

	// mu is held while a chunk is delivered.
	mu    sync.Mutex
	taken uint64
	ended bool
}

// serve runs one call after its opening.
func (in *inbound) serve(recv func() (*agentv1.Frame, error), send func(*agentv1.Receipt) error) error {
	for {
		in.mu.Lock()
		receipt := &agentv1.Receipt{Chunks: in.taken, Applied: in.ended}
		in.mu.Unlock()
		if receipt.Applied {
			<-in.done
		}
		select {
		case <-in.done:
			if in.err != nil {
				return encodeError(in.err)
			}
		default:
		}
		if err := send(receipt); err != nil || receipt.Applied {
			return err
		}
		chunk, err := recv()
		if errors.Is(err, io.EOF) {
			return status.Error(codes.DataLoss, "a stream was cut short")
		} else if err != nil {
			return err
		}
		if err := in.accept(chunk); err != nil {
			return err
		}
	}
}

// accept delivers the next chunk, and drops one that it has. DataLoss asks the
// source to go on from the last receipt.
func (in *inbound) accept(chunk *agentv1.Frame) error {
	if len(chunk.GetData()) > chunkSize {
		return status.Errorf(codes.ResourceExhausted, "a chunk has more than %d bytes", chunkSize)
	}
	if chunkChecksum(in.seed, chunk) != chunk.GetChecksum() {
		return status.Error(codes.DataLoss, "a chunk is corrupt")
	}
	if chunk.GetCompressed() {
		data, err := expand(chunk.GetData())
		if err != nil {
			return status.Errorf(codes.InvalidArgument, "a chunk cannot be expanded: %v", err)
		}
		chunk = &agentv1.Frame{Index: chunk.GetIndex(), Data: data, Last: chunk.GetLast()}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case chunk.GetIndex() < in.taken:
		return nil
	case chunk.GetIndex() > in.taken:
		return status.Errorf(codes.DataLoss, "chunk %d came in place of chunk %d", chunk.GetIndex(), in.taken)
	}
	select {
	case in.chunks <- chunk:
		in.taken, in.ended = in.taken+1, chunk.GetLast()
		return nil
	case <-in.done:
		return encodeError(in.err)
	}
}

// inboundReader is what the receiver reads. It waits out a broken connection.
type inboundReader struct {
	ctx    context.Context
	chunks <-chan *agentv1.Frame
	data   []byte
	// err follows data.
	err error
}

func (r *inboundReader) Read(into []byte) (int, error) {
	for len(r.data) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		select {
		case chunk := <-r.chunks:
			if r.data = chunk.GetData(); chunk.GetLast() {
				r.err = io.EOF
			}
		case <-r.ctx.Done():
			r.err = fmt.Errorf("the attempt ended before the stream: %w", r.ctx.Err())
		}
	}
	n := copy(into, r.data)
	r.data = r.data[n:]
	return n, nil
}

// requireEnd is for a receiver that has stopped at an end mark of its own.
func (r *inboundReader) requireEnd() error {
	switch _, err := r.Read(make([]byte, 1)); {
	case err == nil:
		return errors.New("the stream goes on after the end of its pass")
	case errors.Is(err, io.EOF):
		return nil
	default:
		return err
	}
}
