package transfer

import (
	"context"
	"errors"
	"io"
	"sync"

	agentv1 "drover.dev/drover/proto/agent/v1"
)

var chunkBuffers = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// Send streams what write produces, and returns when the target has applied it.
// write never notices a broken connection, only a link that is given up. If write
// fails, the target never sees the stream end.
func (c *Client) Send(ctx context.Context, part *agentv1.Part, write func(io.Writer) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	out := &outbound{
		Client:  c,
		opening: &agentv1.Opening{Attempt: c.attempt, Number: c.streams.Add(1), Part: part},
		// All but the last chunk count as full, so this holds as many as the window does.
		written: make(chan *agentv1.Frame, window/chunkSize+1),
	}
	seed := openingChecksum(out.opening)

	var writing sync.WaitGroup
	var writeErr error
	writing.Go(func() {
		w := &chunkWriter{ctx: ctx, out: out, seed: seed, compressor: compressor{link: &c.cost}}
		if writeErr = write(w); writeErr == nil {
			writeErr = w.flush(true)
		}
		if writeErr != nil {
			cancel(errWriterFailed)
		}
	})
	err := c.persist(ctx, func() (bool, error) { return out.call(ctx, seed) })
	cancel(decodeError(err))
	writing.Wait()
	out.discard()
	if errors.Is(context.Cause(ctx), errWriterFailed) {
		return writeErr
	}
	return decodeError(err)
}

var errWriterFailed = errors.New("the stream's writer failed")

// chunkWriter cuts a stream into chunks, and blocks while the window is full.
type chunkWriter struct {
	ctx   context.Context
	out   *outbound
	seed  uint32
	index uint64
	data  []byte
	compressor
}

func (w *chunkWriter) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		if w.data == nil {
			w.data = chunkBuffers.Get().(*[chunkSize]byte)[:0]
		}
		n := min(len(data)-written, chunkSize-len(w.data))
		w.data = append(w.data, data[written:written+n]...)
		if written += n; len(w.data) == chunkSize {
			err = w.flush(false)
		}
	}
	return written, err
}

func (w *chunkWriter) flush(last bool) error {
	chunk := &agentv1.Frame{Index: w.index, Last: last}
	chunk.Data, chunk.Compressed = w.squeeze(w.data)
	chunk.Checksum = chunkChecksum(w.seed, chunk)
	waits := !w.out.window.TryAcquire(weight(chunk))
	if waits && w.out.window.Acquire(w.ctx, weight(chunk)) != nil {
		return context.Cause(w.ctx)
	}
	w.out.cost.admitted(len(chunk.GetData()), waits)
	w.out.written <- chunk
	w.index, w.data = w.index+1, nil
	return nil
}

// weight is a chunk's share of the window. A compressed one still holds a whole buffer at each end.
func weight(chunk *agentv1.Frame) int64 {
	if chunk.GetCompressed() && !chunk.GetLast() {
		return chunkSize
	}
	return int64(len(chunk.GetData()))
}
