package files

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// scanBatch is how many names of one directory a goroutine takes at a time.
const scanBatch = 256

// source is an open Tree, or one directory of it.
type source struct {
	root handle
	// upper is set only where root merges the image with an upper directory.
	upper handle
}

func openSource(t Tree) (source, error) {
	src := source{upper: noHandle}
	var err error
	if src.root, err = openRoot(t.Root); err != nil || t.Upper == "" {
		return src, err
	}
	if src.upper, err = openRoot(t.Upper); err != nil {
		src.root.close()
	}
	return src, err
}

func (s source) close() {
	s.root.close()
	s.upper.close()
}

// raced reports the errors that the program causes by changing the tree.
func raced(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.ESTALE) || errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EAGAIN)
}

// enter opens a directory in s. merged says that it builds on the image's.
func (s source) enter(name string, merged bool) (dir source, err error) {
	dir.upper = noHandle
	if dir.root, err = s.root.openDir(name); err != nil || !merged {
		return dir, err
	}
	if dir.upper, err = s.upper.openDir(name); err != nil {
		dir.root.close()
	}
	return dir, err
}

// listed is the directory that has the names to carry. An overlay is always read
// through its mount: the upper directory only tells which names can differ from the image.
func (s source) listed() handle {
	if s.upper != noHandle {
		return s.upper
	}
	return s.root
}

// scanner walks a tree in parallel, with one statx for most entries. It changes no inode that it knows.
type scanner struct {
	known   catalog
	tally   *Tally
	frozen  bool
	began   time.Time
	workers chan struct{}
	fail    context.CancelCauseFunc
}

// scan returns the root of a new snapshot. Unless frozen is set, it tolerates changes under way.
func scan(ctx context.Context, src source, previous *snapshot, tally *Tally, frozen bool) (*inode, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	s := scanner{known: previous.inodes, tally: tally, frozen: frozen, began: Now(), workers: make(chan struct{}, runtime.GOMAXPROCS(0)), fail: fail}
	st, err := src.root.stat("")
	if err != nil {
		return nil, fmt.Errorf("scan the root: %w", err)
	}
	root := new(newInode(&st))
	root.fromImage = src.upper != noHandle
	s.check(rootPath, s.directory(ctx, src, place{rootPath, rootPath}, root, previous.root))
	return root, context.Cause(ctx)
}

func (s *scanner) check(path string, err error) {
	if _, named := errors.AsType[*UnsupportedError](err); named {
		s.fail(err)
	} else if err != nil && (s.frozen || !raced(err)) {
		s.fail(fmt.Errorf("scan %q: %w", path, err))
	}
}

// spawn runs work on a spare worker, or else at once.
func (s *scanner) spawn(group *sync.WaitGroup, work func()) {
	select {
	case s.workers <- struct{}{}:
		group.Go(func() {
			work()
			<-s.workers
		})
	default:
		work()
	}
}

// directory fills in the entries of n and of all beneath it. old, if not nil, probably has about the same.
func (s *scanner) directory(ctx context.Context, parent source, at place, n, old *inode) error {
	dir, err := parent.enter(at.name, n.fromImage)
	if err != nil {
		return err
	}
	defer dir.close()
	listing, err := s.list(dir.listed(), n, old)
	if err != nil || len(listing.entries) == 0 {
		return err
	}
	path := at.path()
	var group sync.WaitGroup
	for batch := range slices.Chunk(listing.entries, scanBatch) {
		if len(batch) < scanBatch {
			s.batch(ctx, dir, path, listing, batch)
		} else {
			s.spawn(&group, func() { s.batch(ctx, dir, path, listing, batch) })
		}
	}
	group.Wait()
	listed := len(listing.entries)
	listing.entries = slices.DeleteFunc(listing.entries, func(e entry) bool { return e.inode == nil })
	n.parts, listing.lasting = listing, len(listing.entries) == listed && n.ctime.settledBefore(s.began)
	return nil
}

// list returns entries without inodes.
func (s *scanner) list(dir handle, n, old *inode) (*parts, error) {
	var text strings.Builder
	p := &parts{}
	if old != nil && old.parts != nil {
		p.entries = make([]entry, 0, len(old.parts.entries))
		if old.parts.lasting && old.looksLike(n) && old.fromImage == n.fromImage {
			for _, e := range old.parts.entries {
				p.entries = append(p.entries, entry{offset: e.offset, length: e.length})
			}
			p.text = old.parts.text
			return p, s.tally.add(len(p.entries), len(p.text))
		}
		text.Grow(len(old.parts.text))
	}
	err := List(int(dir), func(name []byte, _ uint64, _ bool) error {
		p.entries = append(p.entries, entry{offset: uint32(text.Len()), length: uint16(len(name))})
		text.Write(name)
		return s.tally.add(1, len(name))
	})
	if err != nil {
		return nil, err
	}
	p.text = text.String()
	slices.SortFunc(p.entries, func(a, b entry) int { return strings.Compare(p.name(a), p.name(b)) })
	// A name that is made anew can be listed twice.
	p.entries = slices.CompactFunc(p.entries, func(a, b entry) bool { return p.name(a) == p.name(b) })
	return p, nil
}

func (s *scanner) batch(ctx context.Context, dir source, path string, listing *parts, entries []entry) {
	if ctx.Err() != nil {
		return
	}
	var group sync.WaitGroup
	for i := range entries {
		at := place{path, listing.name(entries[i])}
		found, st, err := dir.inspect(at, s.known)
		if target := found.linkTarget(); err == nil && target != "" {
			err = s.tally.add(0, len(target))
		}
		if err != nil || st.mountRoot {
			s.check(at.path(), err)
			continue
		}
		old := s.known.find(&found)
		if old != nil && !found.isDir() && old.looksLike(&found) {
			entries[i].inode = old
			continue
		}
		n := new(found)
		if entries[i].inode = n; n.isDir() {
			s.spawn(&group, func() { s.check(at.path(), s.directory(ctx, dir, at, n, old)) })
		}
	}
	group.Wait()
}

// inspect describes one name, unless the status says that it is a mount point.
func (s source) inspect(at place, known catalog) (n inode, st status, err error) {
	if len(at.dir)+1+len(at.name) > maxPathBytes {
		return n, st, &UnsupportedError{Path: at.path(), What: fmt.Sprintf("a path of over %d bytes", maxPathBytes)}
	}
	st, err = s.root.stat(at.name)
	switch {
	case errors.Is(err, unix.ENOENT) && s.upper != noHandle:
		return n, st, nil
	case err != nil, st.mountRoot:
		return n, st, err
	case st.isDevice():
		return n, st, &UnsupportedError{Path: at.path(), What: "a device node"}
	}
	n = newInode(&st)
	switch {
	case st.format() == unix.S_IFLNK:
		n.parts = &parts{}
		if n.parts.text, err = s.root.readlink(at.name); errors.Is(err, unix.EINVAL) {
			err = unix.ESTALE // no longer a symbolic link
		}
	// An overlay gives every merged directory a link count of one.
	case s.upper == noHandle, n.isDir() && st.links != 1, !n.isDir() && known.find(&n) != nil:
	default:
		n.fromImage, err = buildsOnImage(s.upper, at.name, n.isDir())
	}
	return n, st, err
}

// buildsOnImage reports a merged directory or a metadata-only copy that still
// has its path in the image. False is always safe: the inode is then sent whole.
func buildsOnImage(upper handle, name string, isDir bool) (bool, error) {
	pinned, err := upper.open(name, unix.O_PATH)
	if err != nil {
		return false, err
	}
	defer pinned.close()
	marks, err := pinned.xattrNames()
	switch {
	case err != nil, slices.Contains(marks, "trusted.overlay.redirect"):
		return false, err
	case isDir:
		return !slices.Contains(marks, "trusted.overlay.opaque") && !slices.Contains(marks, "user.overlay.opaque"), nil
	default:
		return slices.Contains(marks, "trusted.overlay.metacopy"), nil
	}
}
