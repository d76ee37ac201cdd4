package fixups

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fh"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fsnotify"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mnt"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/regfile"
	remap "github.com/checkpoint-restore/go-criu/v7/crit/images/remap-file-path"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

// OpenFile is a file that a process had open or mapped.
type OpenFile struct {
	// Name is its path, or the key of an external one.
	Name             string
	External, Folder bool
	// Ghost means that it was removed, and that CRIU would make it again under its old name.
	Ghost bool
}

// Inode is one as CRIU and inotify name it: by the kernel's own number for its file system, which is not always st_dev.
type Inode struct {
	Device uint32
	Inode  uint64
}

// Places says where the target has what a container held. An empty place leaves it to CRIU.
type Places interface {
	PlaceFile(OpenFile) (string, error)
	PlaceWatch(Inode) (string, error)
	// NoteSocket is told each path at which CRIU will bind a socket anew.
	NoteSocket(path string)
}

// Repoint gives the images those places, and reports whether the container has an inotify instance.
func Repoint(images image.Dir, places Places) (watches bool, err error) {
	header, remaps, err := image.Read[remap.RemapFilePathEntry](images.File("remap-fpath"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	ghosts, placed := map[uint32]bool{}, map[uint32]bool{}
	for _, r := range remaps {
		ghosts[r.GetOrigId()] = r.GetRemapType() == remap.RemapType_GHOST
	}
	err = image.Rewrite(images.File("files"), func(entries []*fdinfo.FileEntry) (_ []*fdinfo.FileEntry, err error) {
		for _, entry := range entries {
			switch socket := unix.ByteSliceToString(entry.GetUsk().GetName()); {
			case entry.Reg != nil:
				placed[entry.GetId()], err = repointFile(entry.Reg, ghosts[entry.GetId()], places)
			case entry.Ify != nil:
				watches, err = true, repointWatches(entry.Ify, places)
			case socket != "":
				places.NoteSocket(path.Join(entry.Usk.GetNameDir(), socket))
			}
			if err != nil {
				return nil, err
			}
		}
		return entries, nil
	})
	if err != nil || len(remaps) == 0 {
		return watches, err
	}
	return watches, image.Write(images.File("remap-fpath"), header, slices.DeleteFunc(remaps, func(r *remap.RemapFilePathEntry) bool { return placed[r.GetOrigId()] }))
}

func repointFile(file *regfile.RegFileEntry, ghost bool, places Places) (placed bool, err error) {
	place, err := places.PlaceFile(OpenFile{file.GetName(), file.GetExt(), file.GetMode()&unix.S_IFMT == unix.S_IFDIR, ghost})
	if place == "" || err != nil {
		return false, err
	}
	file.Name, file.Ext, file.MntId = &place, nil, nil
	// CRIU refuses a file that is not as it was.
	file.Size, file.Mode, file.BuildId = nil, nil, nil
	return true, nil
}

// repointWatches gives each watch a path, since its file handle means nothing here.
func repointWatches(instance *fsnotify.InotifyFileEntry, places Places) error {
	for _, entry := range instance.GetWd() {
		place, err := places.PlaceWatch(Inode{entry.GetSDev(), entry.GetIIno()})
		if err != nil {
			return err
		} else if entry.FHandle == nil {
			return fmt.Errorf("the watch of inode %d has no file handle", entry.GetIIno())
		} else if place != "" {
			// With the inode's number, CRIU would prefer a ghost to the path.
			entry.FHandle.Path, entry.FHandle.MntId, entry.IIno = &place, nil, new(uint64(0))
		}
	}
	return nil
}

// KeepExternalMounts deals with subPath mounts of a volume that the kubelet has updated
// since. CRIU would make the removed file again, where the target's own is.
func KeepExternalMounts(images image.Dir) error {
	return image.Edit(images.Find("mountpoints-*"), func(m *mnt.MntEntry) bool {
		if m.ExtKey == nil || m.Deleted == nil {
			return false
		}
		m.Deleted = nil
		return true
	})
}

// WriteWatchPaths fills the cache, in a dump's work folder, in which CRIU looks up the path of a watched inode.
func WriteWatchPaths(dir string, paths map[Inode]string) error {
	const serviceMagic, irmapCacheMagic = 0x55105940, 0x57004059
	var entries []*fh.IrmapCacheEntry
	for id, name := range paths {
		if name == "/" {
			name = "/." // CRIU cuts the slash off.
		}
		if name != "" {
			entries = append(entries, &fh.IrmapCacheEntry{Dev: &id.Device, Inode: &id.Inode, Path: &name})
		}
	}
	if len(entries) == 0 {
		return nil
	}
	return image.Write(filepath.Join(dir, "irmap-cache"), image.Header{serviceMagic, irmapCacheMagic}, entries)
}
