package openfiles

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fsnotify"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mnt"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/regfile"
	remap "github.com/checkpoint-restore/go-criu/v7/crit/images/remap-file-path"
	skunix "github.com/checkpoint-restore/go-criu/v7/crit/images/sk-unix"
	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

func (c *arriving) image(name string) string { return filepath.Join(c.dir.Images(), name) }

func (c *arriving) rewriteImages() error {
	c.keepScratchTimes()

	// A ghost is a removed file that CRIU makes again under its old name.
	header, remaps, err := image.Read[remap.RemapFilePathEntry](c.image("remap-fpath.img"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	ghosts := map[uint32]bool{}
	for _, r := range remaps {
		ghosts[r.GetOrigId()] = r.GetRemapType() == remap.RemapType_GHOST
	}
	watches := map[inodeID]watch{}
	for _, w := range c.notes.Watches {
		watches[w.ID] = w
	}

	placed := map[uint32]bool{}
	err = image.Rewrite(c.image("files.img"), func(entries []*fdinfo.FileEntry) (_ []*fdinfo.FileEntry, err error) {
		for _, entry := range entries {
			switch {
			case entry.GetReg() != nil:
				placed[entry.GetId()], err = c.rewriteFile(entry.GetReg(), ghosts[entry.GetId()])
			case entry.GetIfy() != nil:
				err = c.rewriteWatches(entry.GetIfy(), watches)
			case entry.GetUsk() != nil:
				c.keepSocketTimes(entry.GetUsk())
			}
			if err != nil {
				return nil, err
			}
		}
		return entries, nil
	})
	if err == nil && len(remaps) > 0 {
		err = image.Write(c.image("remap-fpath.img"), header, slices.DeleteFunc(remaps, func(r *remap.RemapFilePathEntry) bool { return placed[r.GetOrigId()] }))
	}
	if err != nil || !c.notes.StaleMounts {
		return err
	}
	return c.rewriteMounts()
}

// rewriteFile reports whether it has pointed the entry at a file that exists.
func (c *arriving) rewriteFile(file *regfile.RegFileEntry, isGhost bool) (placed bool, err error) {
	name := file.GetName()
	m := c.layout.at(name)
	place := ""
	switch {
	case file.GetExt():
		place = c.external[name]
	case c.moved[name] != "":
		place = c.moved[name]
	case name == m.point && m.origin != fromCRIU && m.origin != fromTree:
		place = name
	case isGhost && file.GetMode()&unix.S_IFMT == unix.S_IFDIR:
		// CRIU would take a folder that has the name now, and then remove it.
		place, err = c.nameRemovedFolder(name)
	case isGhost:
		c.keepTimeOf(path.Dir(name))
		c.keepTimeOf(m.point)
	case m.origin == fromVolume:
		place, err = c.placeInVolume(m, name, &c.names)
	case m.origin == fromElsewhere:
		place = name // Other pods can write to it.
	}
	if place == "" || err != nil {
		return false, err
	}
	file.Name, file.Ext, file.MntId = &place, nil, nil
	// CRIU refuses a file that is not as it was.
	file.Size, file.Mode, file.BuildId = nil, nil, nil
	return true, nil
}

// rewriteWatches gives each watch a path, since its file handle means nothing here.
func (c *arriving) rewriteWatches(instance *fsnotify.InotifyFileEntry, noted map[inodeID]watch) (err error) {
	c.hasQueues = true
	for _, entry := range instance.GetWd() {
		id := inodeID{entry.GetSDev(), entry.GetIIno()}
		w, known := noted[id]
		place := cmp.Or(w.Path, c.places[id])
		switch m := c.layout.at(w.Path); {
		case !known, entry.GetFHandle() == nil:
			return fmt.Errorf("the source has no note on the watch of inode %d", id.Inode)
		case m.origin == fromVolume:
			place, err = c.placeInVolume(m, w.Path, &c.watchedNames)
		case place == "" && w.IsRemovedFolder:
			place, err = c.standInFolder("/", &c.watchedNames)
		case place == "":
			continue // CRIU finds its ghost by the inode's number.
		}
		if err != nil {
			return err
		}
		entry.FHandle.Path, entry.FHandle.MntId = &place, nil
		// With the inode's number, CRIU would prefer a ghost to the path.
		entry.IIno = new(uint64(0))
	}
	return nil
}

// keepSocketTimes prepares for CRIU removing a socket's file and binding it anew.
func (c *arriving) keepSocketTimes(socket *skunix.UnixSkEntry) {
	name := unix.ByteSliceToString(socket.GetName())
	if name == "" {
		return
	}
	rootfs := c.layout[0].source
	if resolved, err := securejoin.SecureJoin(rootfs, path.Join(socket.GetNameDir(), name)); err == nil {
		name = path.Join("/", strings.TrimPrefix(resolved, rootfs))
		c.keepTimeOf(name)
		c.keepTimeOf(path.Dir(name))
	}
}

func (c *arriving) keepTimeOf(inside string) {
	if s, err := c.inTree(inside); err == nil {
		c.keepTime(s)
	}
}

// rewriteMounts deals with subPath mounts of a volume that the kubelet has updated
// since. CRIU would make the removed file again, where the target's own is.
func (c *arriving) rewriteMounts() error {
	images, err := filepath.Glob(c.image("mountpoints-*.img"))
	for _, name := range images {
		err = errors.Join(err, image.Rewrite(name, func(mounts []*mnt.MntEntry) ([]*mnt.MntEntry, error) {
			for _, m := range mounts {
				if m.ExtKey != nil {
					m.Deleted = nil
				}
			}
			return mounts, nil
		}))
	}
	return err
}
