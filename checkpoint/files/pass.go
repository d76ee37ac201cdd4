package files

import (
	"context"
	"time"

	"drover.dev/drover/checkpoint/fingerprint"
)

// pass turns the difference between two paired snapshots into records.
//
// The names on the target always end up as the scan saw them, however the
// source has changed since. Content and metadata that cannot be read any more
// are left for the next pass.
type pass struct {
	root       handle
	out        *encoder
	final      bool
	compareAll bool
	began      time.Time
	mapped     map[FileID]bool
	writing    []FileID
	key        fingerprint.Key

	// procLinks lead to the Unlinked files.
	procLinks map[FileID]string
	// homes has each file with several names, and the first that it has on the target in this pass.
	homes map[*inode]place
	// slots says where files wait on the target while they are being moved.
	slots map[*inode]int

	links []link
	buf   []byte
	// encoded is room for the metadata of one file.
	encoded []byte
}

type link struct {
	path  string
	inode *inode
}

func (p *pass) run(ctx context.Context, root *inode) error {
	if root.twin != nil {
		if p.detach(rootPath, root.twin); len(p.slots) > 0 {
			root.twin.disturb() // the stash is made in the root
		}
	} else if !root.fromImage {
		p.out.put(record{Op: opCreate, Path: rootPath, Format: root.format()})
	}
	if err := p.attach(ctx, rootPath, root); err != nil {
		return err
	}
	for _, l := range p.links {
		p.out.put(record{Op: opLink, Path: l.path, Target: p.homes[l.inode].path()})
	}
	p.out.put(record{Op: opSweep})
	if err := p.updateDirectories(ctx, place{rootPath, rootPath}, root); err != nil {
		return err
	}
	return p.out.finish()
}

// detach takes away the names that are gone, deepest first so that the old
// paths hold. A file that lives on under another name is stashed.
func (p *pass) detach(path string, old *inode) {
	for _, e := range old.entries() {
		n, at := e.inode, place{path, old.parts.name(e)}
		if n.isDir() {
			p.detach(at.path(), n)
		}
		if e.retained || n.isWhiteout() {
			continue
		}
		if n.twin != nil && p.slots[n.twin] == 0 {
			slot := len(p.slots) + 1
			p.slots[n.twin] = slot
			p.out.put(record{Op: opStash, Path: at.path(), Slot: slot})
		} else if old.twin != nil { // else it goes with its directory
			p.out.put(record{Op: opRemove, Path: at.path()})
		}
		old.disturb()
	}
}

// attach adds the new names, from the top down, and updates all but
// directories. Hard links wait until the names that they refer to are in place.
func (p *pass) attach(ctx context.Context, path string, dir *inode) error {
	for _, e := range dir.entries() {
		n, at := e.inode, place{path, dir.parts.name(e)}
		home, linked := p.homes[n]
		hasHome := home != place{}
		if !e.inherited && dir.twin != nil {
			dir.twin.disturb()
		}
		switch {
		case e.inherited:
		case n.isWhiteout():
			p.out.put(record{Op: opRemove, Path: at.path()})
		case p.slots[n] != 0:
			p.out.put(record{Op: opUnstash, Path: at.path(), Slot: p.slots[n]})
			delete(p.slots, n)
		case hasHome || n.twin != nil:
			p.links = append(p.links, link{at.path(), n})
			continue
		case !n.fromImage:
			p.out.put(record{Op: opCreate, Path: at.path(), Format: n.format(), Target: n.linkTarget()})
		case n.isDir():
			p.out.put(record{Op: opMerge, Path: at.path()})
		}
		var err error
		switch {
		case n.isWhiteout():
			n.twin = nil
		case n.isDir():
			err = p.attach(ctx, at.path(), n)
		case !hasHome:
			if linked {
				p.homes[n] = at
			}
			err = p.update(ctx, at, n)
		}
		if err != nil {
			return err
		}
	}
	return p.out.err
}

// updateDirectories comes last, as any change of names disturbs their times.
func (p *pass) updateDirectories(ctx context.Context, at place, dir *inode) error {
	path := at.path()
	for _, e := range dir.entries() {
		if e.inode.isDir() {
			if err := p.updateDirectories(ctx, place{path, dir.parts.name(e)}, e.inode); err != nil {
				return err
			}
		}
	}
	return p.update(ctx, at, dir)
}
