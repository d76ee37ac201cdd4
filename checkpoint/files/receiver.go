package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"
)

// What a Receiver accepts in one pass. A standby makes them for as long as its pod runs.
const (
	maxStreamBytes = 1 << 40    // holes take none
	maxEntries     = 10_000_000 // names created
)

// Receiver applies one Sender's passes to a directory that nothing else
// changes meanwhile. It is not safe for concurrent use.
type Receiver struct {
	path   string
	target *target
	in     *decoder

	maxEntries int
	passes     int
	entries    int
	broken     error

	// allocate is nil unless someone else is to pay for the pages.
	allocate func(fd int, offset, length int64) error

	selected selection
	buf      []byte
}

// selection is the inode that content and metadata records apply to.
type selection struct {
	path     string
	format   uint32
	handle   handle
	writable bool
}

// NewReceiver opens root, which for an overlay is the mount and never its upper
// directory. It cannot be unmounted until Close.
func NewReceiver(root string) (*Receiver, error) {
	t, err := openTarget(root)
	if err != nil {
		return nil, err
	}
	return &Receiver{
		path:       root,
		target:     t,
		in:         newDecoder(),
		maxEntries: maxEntries,
		selected:   selection{handle: noHandle},
		buf:        make([]byte, blockSize),
	}, nil
}

// AllocateWith has allocate called for each range that is about to be written, if
// the tree is in memory. Call it before Receive.
func (r *Receiver) AllocateWith(allocate func(fd int, offset, length int64) error) error {
	inMemory, err := r.target.root.onFileSystem(unix.TMPFS_MAGIC)
	if inMemory {
		r.allocate = allocate
	}
	return err
}

// Receive applies the next pass. It may read past the end of the pass, so rd
// must hold nothing else, and ctx does not interrupt a blocked read. Errors in
// the stream match ErrInvalidStream or ErrLimit. After any error the tree is
// incomplete, and all later passes fail too.
func (r *Receiver) Receive(ctx context.Context, rd io.Reader) error {
	if r.broken != nil {
		return fmt.Errorf("no more passes are accepted: %w", r.broken)
	}
	err := r.receive(ctx, rd)
	r.choose(selection{handle: noHandle})
	if err != nil {
		r.broken = fmt.Errorf("receive into %q: %w", r.path, err)
	}
	return r.broken
}

// Close releases the root, and leaves the tree as it is.
func (r *Receiver) Close() error {
	if r.target == nil {
		return nil
	}
	err := r.target.close()
	r.target, r.broken = nil, fs.ErrClosed
	return err
}

func (r *Receiver) receive(ctx context.Context, rd io.Reader) error {
	r.entries = 0
	h, err := r.in.start(rd)
	if err != nil {
		return err
	}
	if h.Version != streamVersion {
		return invalid("it has version %d, and this node reads version %d", h.Version, streamVersion)
	}
	if r.passes++; h.Pass != r.passes {
		return invalid("got pass %d in place of pass %d", h.Pass, r.passes)
	}
	for ctx.Err() == nil {
		rec, err := r.in.record()
		if err != nil {
			return err
		}
		if rec.Op == opEnd {
			return r.target.sweep()
		}
		if err := r.apply(&rec); err != nil {
			if errors.Is(err, unix.EXDEV) {
				err = fmt.Errorf("another mount is in the way: %w", err)
			}
			return fmt.Errorf("%q: %w", cmp.Or(rec.Path, r.selected.path, rootPath), err)
		}
	}
	return ctx.Err()
}

func (r *Receiver) choose(s selection) {
	r.selected.handle.close()
	r.selected = s
}

func (r *Receiver) apply(rec *record) error {
	if rec.Op == opCreate && rec.Path != rootPath || rec.Op == opMerge || rec.Op == opLink {
		if r.entries++; r.entries > r.maxEntries {
			return fmt.Errorf("%w: more than %d entries", ErrLimit, r.maxEntries)
		}
	}
	switch rec.Op {
	case opRemove:
		return r.target.remove(rec.Path)
	case opStash:
		return r.target.stash(rec.Path, rec.Slot)
	case opUnstash:
		return r.target.unstash(rec.Slot, rec.Path)
	case opLink:
		return r.target.link(rec.Target, rec.Path)
	case opMerge:
		return r.target.merge(rec.Path)
	case opSweep:
		return r.target.sweep()
	case opCreate:
		h, err := r.target.create(rec.Path, rec.Format, rec.Target)
		if err == nil {
			r.choose(selection{path: rec.Path, format: rec.Format, handle: h, writable: rec.Format == unix.S_IFREG})
		}
		return err
	case opSelect:
		h, st, err := r.target.root.pin(rec.Path)
		if err != nil {
			return err
		}
		r.choose(selection{path: rec.Path, format: st.format(), handle: h})
		if st.format() != rec.Format {
			return invalid("expected a file of type %#o, found %#o", rec.Format, st.format())
		}
		return nil
	case opMetadata:
		if r.selected.handle == noHandle {
			return invalid("metadata for no file")
		}
		return r.selected.handle.setMetadata(r.selected.format, rec.Metadata)
	default:
		return r.applyContent(rec)
	}
}

func (r *Receiver) applyContent(rec *record) error {
	if r.selected.format != unix.S_IFREG {
		return invalid("content for what is not a regular file")
	}
	if !r.selected.writable {
		h, err := r.selected.handle.reopen(unix.O_WRONLY)
		if err != nil {
			return err
		}
		r.choose(selection{path: r.selected.path, format: unix.S_IFREG, handle: h, writable: true})
	}
	fd := int(r.selected.handle)
	switch rec.Op {
	case opResize:
		return unix.Ftruncate(fd, rec.Length)
	case opPunch:
		return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, rec.Offset, rec.Length)
	}
	data := r.buf[:rec.Length]
	if err := r.in.data(data); err != nil {
		return err
	}
	if r.allocate != nil && len(data) > 0 {
		if err := r.allocate(fd, rec.Offset, rec.Length); err != nil {
			return err
		}
	}
	for offset := rec.Offset; len(data) > 0; {
		n, err := unix.Pwrite(fd, data, offset)
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}
