package files

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Now reads the clock that file times come from. It lags the fine one by a tick, and by any time for which
// the processor that keeps it was stalled.
func Now() time.Time {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // If that fails, no file is settled.
	return time.Unix(now.Unix())
}

// nanoseconds is a time since 1970.
type nanoseconds int64

// settledBefore reports whether a change made after Now returned t must alter a ctime.
func (ctime nanoseconds) settledBefore(t time.Time) bool {
	granularity := 10 * time.Millisecond // the largest step, short of seconds, in which a file system keeps times
	if ctime%1e9 == 0 {
		granularity += time.Second // the file system may keep whole seconds
	}
	return time.Unix(0, int64(ctime)).Add(granularity).Before(t)
}

// edit is the change to one inode. It selects the inode on the target only
// when there is something to say.
type edit struct {
	*pass
	path     string
	inode    *inode
	selected bool
	changed  bool
}

func (e *edit) begin() *encoder {
	if !e.selected {
		e.out.put(record{Op: opSelect, Path: e.path, Format: e.inode.format()})
	}
	e.selected, e.changed = true, true
	return e.out
}

// update brings the content and metadata of the target's inode up to n.
func (p *pass) update(ctx context.Context, at place, n *inode) error {
	var old inode
	isNew := n.twin == nil
	if !isNew {
		old = *n.twin
	}
	n.twin, n.sent, n.metadata = nil, true, old.metadata
	mapped := p.mapped[n.id()]
	n.settled = !mapped && n.ctime.settledBefore(p.began)
	if old.settled && old.looksLike(n) && !mapped && (!p.compareAll || !n.hasOwnContent()) {
		if n.hasOwnContent() {
			n.content, n.parts = old.content, old.parts
		}
		return nil
	}
	if err := errors.Join(ctx.Err(), p.out.err); err != nil {
		return err
	}
	n.settled = n.settled && !slices.Contains(p.writing, n.id())

	e := edit{pass: p, path: at.path(), inode: n, selected: isNew && !n.isDir() && !n.fromImage}
	if n.hasOwnContent() {
		if n.size != old.size {
			e.begin().put(record{Op: opResize, Length: n.size})
		}
		n.setBlocks(clip(old.blocks(), n.size))
	}
	file, now, err := e.open()
	if raced(err) && !p.final {
		n.disturb()
		return nil
	} else if file != noHandle {
		err = e.sendContent(ctx, file)
		file.close()
	}
	if err != nil {
		return fmt.Errorf("read %q: %w", e.path, err)
	}
	p.encoded = now.appendCompared(p.encoded[:0])
	if n.metadata = p.key.Of(p.encoded); e.changed || n.metadata != old.metadata {
		e.begin().put(record{Op: opMetadata, Metadata: now})
	}
	return nil
}

// open reads the metadata, and opens the file if it has content.
func (e *edit) open() (handle, *metadata, error) {
	n := e.inode
	pinned, st, err := e.pin()
	if err != nil {
		return noHandle, nil, err
	}
	defer pinned.close()
	// The inode number of an overlay's directory lasts only while it is cached.
	if st.format() != n.format() || st.id != n.id() && (!n.isDir() || !e.final) {
		return noHandle, nil, unix.ESTALE
	}
	now := &metadata{Permissions: st.mode &^ unix.S_IFMT, UID: st.uid, GID: st.gid, Atime: st.atime, Mtime: st.mtime}
	if now.Xattrs, err = pinned.xattrs(e.path); err != nil || !n.hasOwnContent() || n.size == 0 {
		return noHandle, now, err
	}
	file, err := pinned.reopen(unix.O_RDONLY)
	return file, now, err
}
