package carry

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strconv"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/pstree"
	remap "github.com/checkpoint-restore/go-criu/v7/crit/images/remap-file-path"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
)

var (
	taskFile    = regexp.MustCompile(`^/proc/(\d+)(?:/task/(\d+))?(/.*)?$`)
	remapHeader = image.Header{0x54564319, 0x59133954}
)

// threadFile is an open file in /proc of a thread other than the first. CRIU opens files before it makes threads.
type threadFile struct {
	path     string
	flags    int
	position int64
	holders  []descriptor
}

// postponeThreadFiles has CRIU open the first thread's file in place of each. For a thread that has ended it
// has CRIU do as for a process that has.
func postponeThreadFiles(images image.Dir) (postponed []threadFile, err error) {
	tree, err := images.Processes()
	if err != nil {
		return nil, err
	}
	holders, err := holdersOf(images, tree)
	if err != nil {
		return nil, err
	}
	leaders := map[string]string{}
	for _, process := range tree {
		for _, tid := range append(process.GetThreads(), process.GetPid()) {
			leaders[fmt.Sprint(tid)] = fmt.Sprint(process.GetPid())
		}
	}
	ended := map[uint32]uint32{}
	err = image.Rewrite(images.File("files"), func(files []*fdinfo.FileEntry) ([]*fdinfo.FileEntry, error) {
		for _, file := range files {
			parts := taskFile.FindStringSubmatch(file.GetReg().GetName())
			if parts == nil || len(holders[file.GetId()]) == 0 {
				continue
			}
			pid, tid, rest := parts[1], cmp.Or(parts[2], parts[1]), parts[3]
			under := func(id string) *string {
				if parts[2] == "" {
					return new("/proc/" + id + rest)
				}
				return new("/proc/" + id + "/task/" + id + rest)
			}
			switch leader, lives := leaders[tid]; {
			case lives && (leader != tid || leader != pid):
				postponed = append(postponed, threadFile{file.Reg.GetName(), int(file.Reg.GetFlags()), int64(file.Reg.GetPos()), holders[file.GetId()]})
				file.Reg.Name, file.Reg.Pos = under(leader), new(uint64(0))
			case !lives && tid != pid:
				number, _ := strconv.ParseUint(tid, 10, 32)
				file.Reg.Name, ended[file.GetId()] = under(tid), uint32(number)
			}
		}
		return files, nil
	})
	if err != nil || len(ended) == 0 {
		return postponed, err
	}
	return postponed, markEnded(images, ended)
}

// markEnded takes the IDs of threads by those of their files.
func markEnded(images image.Dir, ended map[uint32]uint32) error {
	_, remaps, err := image.Read[remap.RemapFilePathEntry](images.File("remap-fpath"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	remaps = slices.DeleteFunc(remaps, func(r *remap.RemapFilePathEntry) bool { return ended[r.GetOrigId()] != 0 })
	for file, tid := range ended {
		remaps = append(remaps, &remap.RemapFilePathEntry{OrigId: &file, RemapId: &tid, RemapType: remap.RemapType_PROCFS.Enum()})
	}
	return image.Write(images.File("remap-fpath"), remapHeader, remaps)
}

// holdersOf returns all descriptors of each open file description, by its ID.
func holdersOf(images image.Dir, tree []*pstree.PstreeEntry) (map[uint32][]descriptor, error) {
	holders := map[uint32][]descriptor{}
	for _, process := range tree {
		ids, err := image.Entries[core.TaskKobjIdsEntry](images.File("ids-%d", process.GetPid()))
		if err != nil {
			return nil, err
		}
		for _, id := range ids {
			table, err := image.Entries[fdinfo.FdinfoEntry](images.File("fdinfo-%d", id.GetFilesId()))
			if err != nil {
				return nil, err
			}
			for _, entry := range table {
				holders[entry.GetId()] = append(holders[entry.GetId()], descriptor{int(process.GetPid()), int(entry.GetFd())})
			}
		}
	}
	return holders, nil
}

func (c container) openThreadFiles(files []threadFile, into *replacements) error {
	const kept = unix.O_ACCMODE | unix.O_APPEND | unix.O_NONBLOCK | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_PATH
	for _, f := range files {
		fd, err := c.open(f.path, f.flags&kept)
		if err == nil {
			*into = append(*into, replacement{fd, f.holders})
		}
		if err == nil && f.position > 0 {
			_, err = unix.Seek(fd, f.position, io.SeekStart)
		}
		if err != nil {
			return fmt.Errorf("open %q: %w", f.path, err)
		}
	}
	return nil
}
