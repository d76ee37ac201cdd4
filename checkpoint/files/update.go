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

// settledBefore reports whether a change made after Now returned t must alter the ctime.
func (s *status) settledBefore(t time.Time) bool {
	granularity := 10 * time.Millisecond // the largest step, short of seconds, in which a file system keeps times
	if s.ctime.Nsec == 0 {
		granularity += time.Second // the file system may keep whole seconds
	}
	return time.Unix(s.ctime.Sec, s.ctime.Nsec).Add(granularity).Before(t)
}

func (s *status) sameMetadata(o *status) bool {
	return s.mode == o.mode && s.uid == o.uid && s.gid == o.gid && s.mtime == o.mtime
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
	old, isNew := n.before, n.before == nil
	n.before = nil // or every snapshot would stay reachable
	if isNew {
		old = &inode{}
	}
	n.xattrs, n.blocks = old.xattrs, old.blocks
	mapped := p.mapped[n.id]
	n.settled = !mapped && n.settledBefore(p.began)
	if old.settled && old.id == n.id && old.ctime == n.ctime && old.size == n.size && old.sameMetadata(&n.status) &&
		!n.touched && !mapped && (!p.compareAll || !n.hasOwnContent()) {
		return nil
	}
	if err := errors.Join(ctx.Err(), p.out.err); err != nil {
		return err
	}
	n.settled = n.settled && !slices.Contains(p.writing, n.id)

	e := edit{pass: p, path: at.path(), inode: n, selected: isNew && !n.isDir() && !n.fromImage}
	if n.hasOwnContent() && n.size != old.size {
		e.begin().put(record{Op: opResize, Length: n.size})
	}
	n.blocks = clip(n.blocks, n.size)
	file, err := e.open()
	if raced(err) && !p.final {
		n.settled, err = false, nil
	} else if file != noHandle {
		err = e.sendContent(ctx, file)
		file.close()
	}
	if err != nil {
		return fmt.Errorf("read %q: %w", e.path, err)
	}
	if e.changed || n.touched || !old.sameMetadata(&n.status) || !slices.Equal(old.xattrs, n.xattrs) {
		p.entries++
		e.begin().put(record{Op: opMetadata, Metadata: &metadata{
			Permissions: n.mode &^ unix.S_IFMT, UID: n.uid, GID: n.gid,
			Atime: n.atime, Mtime: n.mtime, Xattrs: n.xattrs,
		}})
	}
	return nil
}

// open reads the extended attributes, and opens the file if it has content.
func (e *edit) open() (handle, error) {
	n := e.inode
	pinned, st, err := e.pin()
	if err != nil {
		return noHandle, err
	}
	defer pinned.close()
	// The inode number of an overlay's directory lasts only while it is cached.
	if st.format() != n.format() || st.id != n.id && (!n.isDir() || !e.final) {
		return noHandle, unix.ESTALE
	}
	attrs, err := pinned.xattrs(e.path)
	if err != nil {
		return noHandle, err
	}
	n.xattrs = attrs
	if !n.hasOwnContent() || n.size == 0 {
		return noHandle, nil
	}
	return pinned.reopen(unix.O_RDONLY)
}
