package files

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/fingerprint"
)

// inode is one file as a scan saw it and, after the pass, as the target has it. A tree may have
// millions, so it holds 80 bytes, and one that has not changed is shared by successive snapshots.
type inode struct {
	number uint64
	// device has the 32 bits that Linux uses.
	device uint32
	// kind is the format without its twelve low zeros. Zero stands for a name that the overlay hides from the image.
	kind uint8
	// fromImage marks an inode that builds on the image's at the same path: a
	// directory whose entries are only the differences, or a file whose content
	// is the image's. It is never moved on the target.
	fromImage bool
	// sent means that an earlier pass has put it on the target.
	sent bool
	// settled means that any later change must show in ctime.
	settled bool
	size    int64
	ctime   nanoseconds
	// metadata is of what the target has, or zero if that is not known.
	metadata fingerprint.Sum
	// content is of a file that is one block with no hole, and else zero.
	content fingerprint.Sum
	// twin is the same file in the other of two successive snapshots, and may be this inode. It is nil between passes.
	twin *inode
	// parts is nil for most files.
	parts *parts
}

// parts is what only some inodes have.
type parts struct {
	// text is the target of a symbolic link, or all the names in a directory.
	text string
	// entries are sorted by name.
	entries []entry
	blocks  []block
	// lasting means that these are all the names, until the directory's ctime changes.
	lasting bool
}

const formatShift = 12

func newInode(st *status) inode {
	return inode{number: st.id.Inode, device: uint32(st.id.Device), kind: uint8(st.format() >> formatShift), size: st.size, ctime: st.ctime}
}

func (n *inode) id() FileID       { return FileID{Device: uint64(n.device), Inode: n.number} }
func (n *inode) format() uint32   { return uint32(n.kind) << formatShift }
func (n *inode) isDir() bool      { return n.format() == unix.S_IFDIR }
func (n *inode) isWhiteout() bool { return n.kind == 0 }

// hasOwnContent reports a regular file whose content has to be carried.
func (n *inode) hasOwnContent() bool { return n.format() == unix.S_IFREG && !n.fromImage }

// looksLike reports the same file with the same times.
func (n *inode) looksLike(other *inode) bool {
	return n.id() == other.id() && n.ctime == other.ctime && n.size == other.size
}

func (n *inode) linkTarget() string {
	if n.parts == nil || n.isDir() {
		return ""
	}
	return n.parts.text
}

func (n *inode) entries() []entry {
	if n.parts == nil {
		return nil
	}
	return n.parts.entries
}

// disturb notes that the target's metadata is no longer what was sent.
func (n *inode) disturb() { n.settled, n.metadata = false, fingerprint.Sum{} }

// blocks lists the data that the target has.
func (n *inode) blocks() []block {
	switch {
	case n.content != fingerprint.Sum{}:
		return []block{{end: n.size, hash: n.content}}
	case n.parts != nil:
		return n.parts.blocks
	}
	return nil
}

// setBlocks is for a regular file.
func (n *inode) setBlocks(blocks []block) {
	n.content, n.parts = fingerprint.Sum{}, nil
	if len(blocks) == 1 && blocks[0].offset == 0 && blocks[0].end == n.size && blocks[0].hash != n.content {
		n.content = blocks[0].hash
	} else if len(blocks) > 0 {
		n.parts = &parts{blocks: blocks}
	}
}

// place is a path that is joined only when needed.
type place struct {
	dir, name string
}

func (p place) path() string { return join(p.dir, p.name) }

type entry struct {
	inode *inode
	// The name is that part of the directory's text.
	offset uint32
	length uint16
	// inherited: the previous snapshot has this file under this name in this
	// directory. retained: so has the next.
	inherited, retained bool
}

func (p *parts) name(e entry) string { return p.text[e.offset : e.offset+uint32(e.length)] }

func (p *parts) find(name string) (index int, found bool) {
	return slices.BinarySearchFunc(p.entries, name, func(e entry, name string) int { return strings.Compare(p.name(e), name) })
}

// catalog finds the inodes of a snapshot by device and number. Across snapshots that is only
// a hint, as numbers are reused: a wrong match costs a comparison.
type catalog map[uint32]map[uint64]*inode

// find returns the inode that has the number, format and link target of n.
func (c catalog) find(n *inode) *inode {
	if known := c[n.device][n.number]; known != nil && known.kind == n.kind && known.linkTarget() == n.linkTarget() {
		return known
	}
	return nil
}

func (c catalog) add(n *inode) {
	if c[n.device] == nil {
		c[n.device] = map[uint64]*inode{}
	}
	c[n.device][n.number] = n
}

// forget removes what is beneath a directory of the previous snapshot, and not shared with the next.
func (c catalog) forget(old *inode) {
	for _, e := range old.entries() {
		if n := e.inode; n.twin != n {
			if c[n.device][n.number] == n {
				delete(c[n.device], n.number)
			}
			c.forget(n)
		}
	}
}

// snapshot is a tree as the target has it.
type snapshot struct {
	root   *inode
	inodes catalog
}

// advance makes a scanned tree the snapshot's, and pairs its inodes with those that the target
// already has: by identity, which finds renames, and then by name, which lets a replaced file
// be updated in place. It returns the inodes that have several names, each with an empty place.
func (s *snapshot) advance(root *inode) (linked map[*inode]place) {
	previous := s.root
	s.root, linked = root, map[*inode]place{}
	s.pairByIdentity(root, linked)
	if previous != nil {
		pair(previous, root)
		pairByName(root)
		s.inodes.forget(previous)
	}
	return linked
}

func pair(old, n *inode) { old.twin, n.twin = n, old }

// pairByIdentity also makes hard links share one inode.
func (s *snapshot) pairByIdentity(dir *inode, linked map[*inode]place) {
	entries := dir.entries()
	for i := range entries {
		e := &entries[i]
		if n := e.inode; !n.fromImage && !n.isWhiteout() {
			switch known := s.inodes.find(n); {
			case known == nil && n.sent:
				// Another file took its number during the scan. It is a new one until the next pass.
				e.inode = &inode{number: n.number, device: n.device, kind: n.kind, size: n.size, ctime: n.ctime}
				if target := n.linkTarget(); target != "" {
					e.inode.parts = &parts{text: target}
				}
			case known == nil:
				s.inodes.add(n)
			case known.sent && known.twin == nil:
				if pair(known, n); known != n {
					s.inodes.add(n)
				}
			case !n.isDir():
				e.inode, linked[known] = known, place{}
			default:
				// A directory that moves during the scan can be seen twice, and is
				// then two directories until the next pass.
			}
		}
		s.pairByIdentity(e.inode, linked)
	}
}

func pairByName(dir *inode) {
	var olds []entry
	entries := dir.entries()
	if dir.twin != nil {
		olds = dir.twin.entries()
	}
	for i := range entries {
		e := &entries[i]
		name := dir.parts.name(*e)
		for len(olds) > 0 && dir.twin.parts.name(olds[0]) < name {
			olds = olds[1:]
		}
		if len(olds) > 0 && dir.twin.parts.name(olds[0]) == name {
			old, n := olds[0].inode, e.inode
			if old.twin == nil && n.twin == nil && old.kind == n.kind && old.linkTarget() == n.linkTarget() && old.fromImage == n.fromImage {
				pair(old, n)
			}
			e.inherited = n.twin == old
			olds[0].retained = e.inherited
		}
		pairByName(e.inode)
	}
}
