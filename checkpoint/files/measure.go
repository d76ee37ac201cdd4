package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Generous sizes of the framing, in bytes.
const (
	passOverhead  = 1024
	entryOverhead = 96
	blockOverhead = 24
)

// Count adds a tree's names to tally, and returns ErrTooManyNames as soon as there are. It only lists
// directories, which takes a fraction of the time of Measure, and may miss some of what that finds.
func Count(ctx context.Context, t Tree, tally *Tally) error {
	root, err := openRoot(cmp.Or(t.Upper, t.Root))
	if err != nil {
		return err
	}
	defer root.close()
	return count(ctx, root, place{rootPath, rootPath}, tally)
}

func count(ctx context.Context, parent handle, at place, tally *Tally) error {
	path := at.path()
	if len(path) > maxPathBytes {
		return nil
	}
	dir, err := parent.openDir(at.name)
	if err != nil {
		return nil //nolint:nilerr // Measure says what is wrong with it, if anything is.
	}
	defer dir.close()
	err = List(int(dir), func(name []byte, _ uint64, mayBeDir bool) error {
		if err := cmp.Or(tally.add(1, len(name)), ctx.Err()); err != nil || !mayBeDir {
			return err
		}
		return count(ctx, dir, place{path, string(name)}, tally)
	})
	if raced(err) {
		return nil
	}
	return err
}

// Measure estimates the length of a first pass without reading any content, and adds the names to tally.
// Its memory does not grow with the tree. It returns an *UnsupportedError for an entry that cannot be carried.
func Measure(ctx context.Context, t Tree, tally *Tally) (int64, error) {
	src, err := openSource(t)
	if err != nil {
		return 0, err
	}
	defer src.close()
	m := measurement{tally: tally, bytes: passOverhead}
	m.huge, _ = src.root.onFileSystem(unix.HUGETLBFS_MAGIC)
	root := place{rootPath, rootPath}
	if err := cmp.Or(m.addXattrs(src.root, root), m.directory(ctx, src, root, src.upper != noHandle)); err != nil {
		return 0, fmt.Errorf("measure %q: %w", t.Root, err)
	}
	return m.bytes, nil
}

type measurement struct {
	tally *Tally
	// huge is set for huge pages, which can only be written through a mapping.
	huge  bool
	bytes int64
}

func (m *measurement) directory(ctx context.Context, parent source, at place, merged bool) error {
	dir, err := parent.enter(at.name, merged)
	if err != nil {
		return err
	}
	defer dir.close()
	path := at.path()
	return List(int(dir.listed()), func(name []byte, _ uint64, _ bool) error {
		if err := cmp.Or(ctx.Err(), m.entry(ctx, dir, place{path, string(name)})); !raced(err) {
			return err
		}
		return nil
	})
}

func (m *measurement) entry(ctx context.Context, dir source, at place) error {
	n, st, err := dir.inspect(at, nil)
	switch {
	case err != nil || st.mountRoot:
		return err
	case m.huge:
		return &UnsupportedError{Path: at.path(), What: "made of huge pages"}
	}
	m.bytes += entryOverhead + int64(2*(len(at.dir)+len(at.name))+len(n.linkTarget()))
	if err := m.tally.add(1, len(at.name)+len(n.linkTarget())); err != nil || n.isWhiteout() {
		return err
	}
	if n.hasOwnContent() {
		// Each name counts its part, so that none has to be remembered.
		data := min(st.size, st.allocated)
		m.bytes += (data + (data/blockSize+1)*blockOverhead) / int64(max(st.links, 1))
	}
	if err := m.addXattrs(dir.root, at); err != nil || !n.isDir() {
		return err
	}
	return m.directory(ctx, dir, at, n.fromImage)
}

func (m *measurement) addXattrs(dir handle, at place) error {
	if size, err := unix.Llistxattr(dir.procPath()+"/"+at.name, nil); err == nil && size == 0 || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	pinned, err := dir.open(at.name, unix.O_PATH)
	if err != nil {
		return fmt.Errorf("open %q: %w", at.path(), err)
	}
	defer pinned.close()
	attrs, err := pinned.xattrs(at.path())
	for _, a := range attrs {
		m.bytes += int64(len(a.Name)+len(a.Value)) + blockOverhead
	}
	return err
}
