// Package depot is a node's way to the snapshot store.
package depot

import (
	"context"
	"errors"
	"io"
	"sync/atomic"

	"google.golang.org/grpc"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/errclass"
	agentv1 "drover.dev/drover/proto/agent/v1"
	"drover.dev/drover/transfer"
	"drover.dev/drover/transfer/store"
)

// Depot is for one attempt. It implements source.Depot, and contacts nothing before Begin or Download.
type Depot struct {
	Access   v1alpha1.StoreAccess
	Identity *transfer.Identity
	// Bandwidth holds for uploads outside the pause.
	Bandwidth *transfer.Bandwidth
	// Spool is the folder with the pod's state.
	Spool string

	store   *store.Store
	writer  atomic.Pointer[store.Writer]
	spooled counter
}

// open returns the snapshot, and its base if it has one.
func (d *Depot) open(ctx context.Context) (own store.Ref, base *store.Ref, err error) {
	keys, err := d.Identity.Unseal(d.Access.SealedKeys)
	if err != nil {
		return own, nil, err
	}
	own = store.Ref{Lineage: d.Access.Lineage, ID: d.Access.ID}
	if rest := keys[copy(own.Key[:], keys):]; d.Access.BaseID != "" {
		base = &store.Ref{Lineage: d.Access.Lineage, ID: d.Access.BaseID}
		copy(base.Key[:], rest)
	}
	d.store, err = store.Open(ctx, d.Access.URL)
	return own, base, err
}

// Download fills the spool's folder, once reserve has made room for so many bytes.
func (d *Depot) Download(ctx context.Context, reserve func(bytes int64) error) error {
	own, _, err := d.open(ctx)
	if err != nil {
		return err
	}
	snapshot, err := d.store.Find(ctx, own)
	if _, lacking := errors.AsType[store.Missing](err); lacking {
		// This node may not have mounted the volume yet, and another may have.
		return errclass.StoreFailed.Errorf("as this node sees it, %s", errclass.Of(err, "").Message)
	} else if err != nil {
		return err
	}
	if err := reserve(snapshot.Bytes()); err != nil {
		return err
	}
	return snapshot.Download(ctx, d.Spool)
}

// Begin fails for a store that cannot be written, before anything is done to the pod.
func (d *Depot) Begin(ctx context.Context, _ *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	if d.writer.Load() != nil {
		return nil, nil
	}
	own, base, err := d.open(ctx)
	if err != nil {
		return nil, err
	}
	writer, err := d.store.NewWriter(ctx, own, base)
	d.writer.Store(writer)
	return nil, err
}

type counter struct{ atomic.Int64 }

func (c *counter) Write(data []byte) (int, error) {
	c.Add(int64(len(data)))
	return len(data), nil
}

// Send only counts what the spool gets.
func (d *Depot) Send(_ context.Context, _ *agentv1.Part, write func(io.Writer) error) error {
	return write(&d.spooled)
}

// Upload stores what the spool has so far.
func (d *Depot) Upload(ctx context.Context, unchanged store.Unchanged, inPause bool) error {
	limit := d.Bandwidth
	if inPause {
		limit = nil
	}
	return d.writer.Load().Upload(ctx, d.Spool, unchanged, limit.Await)
}

// Seal makes a snapshot of the latest upload.
func (d *Depot) Seal(ctx context.Context) error {
	return d.writer.Load().Seal(ctx)
}

// UploadedBytes is what has gone to the store.
func (d *Depot) UploadedBytes() int64 {
	if writer := d.writer.Load(); writer != nil {
		return writer.Sent()
	}
	return 0
}

// ReadBytes is what the uploads have read of the spool.
func (d *Depot) ReadBytes() int64 {
	if writer := d.writer.Load(); writer != nil {
		return writer.Scanned()
	}
	return 0
}

// SentBytes grows with both copies, so that each counts as progress.
func (d *Depot) SentBytes() int64 { return d.spooled.Load() + d.UploadedBytes() }

// Close lets go of the store.
func (d *Depot) Close() error {
	if d.store != nil {
		d.store.Close()
	}
	return nil
}

// A store restores nothing, and so has nothing to commit or to abort.

// Launch does nothing.
func (*Depot) Launch(context.Context, map[string][]byte) error { return nil }

// BeginPause does nothing.
func (*Depot) BeginPause() {}

// Restore does nothing.
func (*Depot) Restore(context.Context) error { return nil }

// Ask knows of no verdict.
func (*Depot) Ask(context.Context) (transfer.Verdict, bool, error) {
	return transfer.Verdict{}, false, nil
}

// Commit fails.
func (*Depot) Commit(context.Context) (transfer.Verdict, error) {
	return transfer.Verdict{}, errors.ErrUnsupported
}

// Abort agrees.
func (*Depot) Abort(_ context.Context, cause *errclass.Error) (transfer.Verdict, error) {
	return transfer.Verdict{Aborted: cause}, nil
}

// Resumptions is 0: the store's driver retries by itself.
func (*Depot) Resumptions() int32 { return 0 }

// Conn is nil.
func (*Depot) Conn() grpc.ClientConnInterface { return nil }
