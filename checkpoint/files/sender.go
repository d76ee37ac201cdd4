package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/fingerprint"
)

// FileID is a file's st_dev and st_ino. For a mapped file take them from
// stat(2) of /proc/PID/map_files/RANGE: on an overlay, those that
// /proc/PID/maps prints can differ.
type FileID struct {
	Device, Inode uint64
}

// PassOptions describes the program's state during one pass.
type PassOptions struct {
	// Final promises that nothing changes the tree during the pass.
	Final bool
	// Mapped lists the files that are mapped shared and writable, whose content
	// can change while their times do not. Give it for every pass, not only the
	// final one. Files outside the tree are ignored.
	Mapped []FileID
	// Writing is what DirectWrites found. The final pass needs none.
	Writing []FileID
	// MappedAt is what Now returned before the caller began to collect Mapped and Writing. Zero means just now.
	MappedAt time.Time
	// Unlinked lists the files of this tree that are open under a name that is gone.
	Unlinked []Unlinked
}

// Stats describes one pass.
type Stats struct {
	Bytes   int64 // the length of the stream
	Entries int   // how many files were created, changed, moved or removed
}

// Sender writes the passes of one tree for one Receiver. It keeps about 400
// bytes for each entry and 32 for each 64 KiB of content, and holds nothing
// open between passes. It is not safe for concurrent use.
type Sender struct {
	tree   Tree
	key    fingerprint.Key
	sent   *snapshot
	passes int
	broken error
	out    *encoder
	buf    []byte
}

// NewSender returns a Sender whose first pass carries the whole of t.
func NewSender(t Tree) *Sender {
	return &Sender{tree: t, key: fingerprint.NewKey(), out: newEncoder(), buf: make([]byte, blockSize)}
}

// Send writes to w what changed since the last pass. It returns an
// *UnsupportedError for an entry that cannot be carried. Once a pass fails
// midway the target's state is unknown, and all later passes fail too.
func (s *Sender) Send(ctx context.Context, w io.Writer, opts PassOptions) (Stats, error) {
	if s.broken != nil {
		return Stats{}, fmt.Errorf("an earlier pass failed: %w", s.broken)
	}
	p := &pass{
		out: s.out, buf: s.buf, key: s.key, final: opts.Final,
		began: opts.MappedAt, mapped: make(map[FileID]bool, len(opts.Mapped)), writing: opts.Writing,
	}
	if p.began.IsZero() {
		p.began = Now()
	}
	for _, id := range opts.Mapped {
		p.mapped[id] = true
	}
	src, err := openSource(s.tree)
	if err != nil {
		return Stats{}, err
	}
	defer src.close()
	p.root = src.root
	if opts.Final {
		if p.compareAll, err = src.hidesMappedWrites(); err != nil {
			return Stats{}, fmt.Errorf("inspect %q: %w", s.tree.Root, err)
		}
	}
	current, err := scan(ctx, src, s.sent, opts.Final)
	if err != nil {
		return Stats{}, fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	if err := current.graft(opts.Unlinked, opts.Final); err != nil {
		return Stats{}, fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	if s.sent != nil {
		current.follow(s.sent)
	}
	s.sent = current
	s.passes++
	p.out.start(w, header{Version: streamVersion, Pass: s.passes})
	if err := p.run(ctx, current.root); err != nil {
		s.broken = fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	return Stats{Bytes: p.out.bytes, Entries: p.entries}, s.broken
}

// hidesMappedWrites reports tmpfs, where a program can map a file, write to it
// and unmap it between two passes without changing any time.
func (s source) hidesMappedWrites() (bool, error) {
	if s.upper != noHandle {
		return s.upper.onFileSystem(unix.TMPFS_MAGIC)
	}
	return s.root.onFileSystem(unix.TMPFS_MAGIC)
}

// Measure estimates the length of a first pass without reading any content. It
// returns an *UnsupportedError for an entry that cannot be carried.
func Measure(ctx context.Context, t Tree) (int64, error) {
	src, err := openSource(t)
	if err != nil {
		return 0, err
	}
	defer src.close()
	current, err := scan(ctx, src, nil, false)
	if err != nil {
		return 0, fmt.Errorf("measure %q: %w", t.Root, err)
	}
	// These can only be written through a mapping.
	if huge, _ := src.root.onFileSystem(unix.HUGETLBFS_MAGIC); huge && len(current.root.entries) > 0 {
		return 0, &UnsupportedError{Path: current.root.entries[0].name, What: "made of huge pages"}
	}
	m := measurement{root: src.root, bytes: passOverhead, seen: map[*inode]bool{}}
	if err := m.add(ctx, rootPath, current.root); err != nil {
		return 0, fmt.Errorf("measure %q: %w", t.Root, err)
	}
	return m.bytes, nil
}

// Generous sizes of the framing, in bytes.
const (
	passOverhead  = 1024
	entryOverhead = 96
	blockOverhead = 24
)

type measurement struct {
	root  handle
	bytes int64
	seen  map[*inode]bool
}

func (m *measurement) add(ctx context.Context, path string, n *inode) error {
	m.bytes += entryOverhead + int64(2*len(path)+len(n.target))
	if n.isWhiteout() || m.seen[n] {
		return nil
	}
	m.seen[n] = true
	if n.hasOwnContent() {
		data := min(n.size, n.allocated)
		m.bytes += data + (data/blockSize+1)*blockOverhead
	}
	if err := errors.Join(ctx.Err(), m.addXattrs(path)); err != nil && !raced(err) {
		return err
	}
	for _, e := range n.entries {
		if err := m.add(ctx, join(path, e.name), e.inode); err != nil {
			return err
		}
	}
	return nil
}

func (m *measurement) addXattrs(path string) error {
	pinned, err := m.root.open(path, unix.O_PATH)
	if err != nil {
		return fmt.Errorf("open %q: %w", path, err)
	}
	defer pinned.close()
	attrs, err := pinned.xattrs(path)
	for _, a := range attrs {
		m.bytes += int64(len(a.Name)+len(a.Value)) + blockOverhead
	}
	return err
}
