package files

import (
	"cmp"
	"context"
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
	// Tally is shared with the same pass over the pod's other trees. Nil means that there are none.
	Tally *Tally
}

// Sender writes the passes of one tree for one Receiver. It keeps about 140
// bytes for each entry and 32 for each 64 KiB of content, and holds nothing
// open between passes. It is not safe for concurrent use.
type Sender struct {
	tree   Tree
	key    fingerprint.Key
	sent   snapshot
	passes int
	broken error
	out    *encoder
	buf    []byte
}

// NewSender returns a Sender whose first pass carries the whole of t.
func NewSender(t Tree) *Sender {
	return &Sender{tree: t, key: fingerprint.NewKey(), sent: snapshot{inodes: catalog{}}, out: newEncoder(), buf: make([]byte, blockSize)}
}

// Anew returns a Sender of the same tree, for another Receiver.
func (s *Sender) Anew() *Sender { return NewSender(s.tree) }

// Send writes to w what changed since the last pass. It returns an
// *UnsupportedError for an entry that cannot be carried, or ErrTooManyNames. Once a pass fails
// midway the target's state is unknown, and all later passes fail too.
func (s *Sender) Send(ctx context.Context, w io.Writer, opts PassOptions) error {
	if s.broken != nil {
		return fmt.Errorf("an earlier pass failed: %w", s.broken)
	}
	p := &pass{
		out: s.out, buf: s.buf, key: s.key, final: opts.Final,
		began: opts.MappedAt, mapped: make(map[FileID]bool, len(opts.Mapped)), writing: opts.Writing, slots: map[*inode]int{},
	}
	if p.began.IsZero() {
		p.began = Now()
	}
	for _, id := range opts.Mapped {
		p.mapped[id] = true
	}
	src, err := openSource(s.tree)
	if err != nil {
		return err
	}
	defer src.close()
	p.root = src.root
	if opts.Final {
		// On tmpfs a program can map a file, write to it and unmap it between two passes without changing any time.
		if p.compareAll, err = src.listed().onFileSystem(unix.TMPFS_MAGIC); err != nil {
			return fmt.Errorf("inspect %q: %w", s.tree.Root, err)
		}
	}
	root, err := scan(ctx, src, &s.sent, cmp.Or(opts.Tally, &Tally{}), opts.Final)
	if err != nil {
		return fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	if p.procLinks, err = graft(root, opts.Unlinked, opts.Final); err != nil {
		return fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	p.homes = s.sent.advance(root)
	s.passes++
	p.out.start(w, header{Version: streamVersion, Pass: s.passes})
	if err := p.run(ctx, root); err != nil {
		s.broken = fmt.Errorf("send %q: %w", s.tree.Root, err)
	}
	return s.broken
}
