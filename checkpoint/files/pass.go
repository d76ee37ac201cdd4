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

	entries int
	slots   int
	links   []link
	buf     []byte
}

type link struct {
	path  string
	inode *inode
}

func (p *pass) run(ctx context.Context, root *inode) error {
	if root.before != nil {
		p.detach(rootPath, root.before)
		root.touched = root.touched || p.slots > 0 // the stash is made in the root
	} else if !root.fromImage {
		p.out.put(record{Op: opCreate, Path: rootPath, Format: root.format()})
	}
	if err := p.attach(ctx, rootPath, root); err != nil {
		return err
	}
	for _, l := range p.links {
		p.change(record{Op: opLink, Path: l.path, Target: l.inode.home.path()})
	}
	p.out.put(record{Op: opSweep})
	if err := p.updateDirectories(ctx, place{rootPath, rootPath}, root); err != nil {
		return err
	}
	return p.out.finish()
}

func (p *pass) change(r record) {
	p.entries++
	p.out.put(r)
}

// detach takes away the names that are gone, deepest first so that the old
// paths hold. A file that lives on under another name is stashed.
func (p *pass) detach(path string, old *inode) {
	for _, e := range old.entries {
		n := e.inode
		if n.isDir() {
			p.detach(join(path, e.name), n)
		}
		if e.retained || n.isWhiteout() {
			continue
		}
		if n.after != nil && n.after.slot == 0 {
			p.slots++
			n.after.slot = p.slots
			p.out.put(record{Op: opStash, Path: join(path, e.name), Slot: p.slots})
		} else if old.after != nil { // else it goes with its directory
			p.change(record{Op: opRemove, Path: join(path, e.name)})
		}
		if old.after != nil {
			old.after.touched = true
		}
	}
}

// attach adds the new names, from the top down, and updates all but
// directories. Hard links wait until the names that they refer to are in place.
func (p *pass) attach(ctx context.Context, path string, dir *inode) error {
	for _, e := range dir.entries {
		n, at := e.inode, place{path, e.name}
		hasHome := n.home != place{}
		dir.touched = dir.touched || !e.inherited
		switch {
		case e.inherited:
		case n.isWhiteout():
			p.change(record{Op: opRemove, Path: at.path()})
		case n.slot != 0:
			p.change(record{Op: opUnstash, Path: at.path(), Slot: n.slot})
			n.slot = 0
		case hasHome || n.before != nil:
			p.links = append(p.links, link{at.path(), n})
			continue
		case !n.fromImage:
			p.out.put(record{Op: opCreate, Path: at.path(), Format: n.format(), Target: n.target})
		case n.isDir():
			p.out.put(record{Op: opMerge, Path: at.path()})
		}
		var err error
		switch {
		case n.isWhiteout():
			n.before = nil
		case n.isDir():
			err = p.attach(ctx, at.path(), n)
		case !hasHome:
			n.home = at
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
	for _, e := range dir.entries {
		if e.inode.isDir() {
			if err := p.updateDirectories(ctx, place{path, e.name}, e.inode); err != nil {
				return err
			}
		}
	}
	return p.update(ctx, at, dir)
}
