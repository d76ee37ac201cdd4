package fixups

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strconv"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	remap "github.com/checkpoint-restore/go-criu/v7/crit/images/remap-file-path"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
)

var (
	taskFile    = regexp.MustCompile(`^/proc/(\d+)(?:/task/(\d+))?(/.*)?$`)
	remapHeader = image.Header{0x54564319, 0x59133954}
)

// ThreadFile is an open file in /proc of a thread other than the first. CRIU opens files before it makes threads.
type ThreadFile struct {
	Path     string
	Flags    int
	Position int64
	Holders  []proc.Descriptor
}

// PostponeThreadFiles has CRIU open the first thread's file in place of each. For a thread that has ended it
// has CRIU do as for a process that has.
func PostponeThreadFiles(images image.Dir) (postponed []ThreadFile, err error) {
	tree, err := images.Processes()
	if err != nil {
		return nil, err
	}
	holders, err := images.Holders()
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
				postponed = append(postponed, ThreadFile{file.Reg.GetName(), int(file.Reg.GetFlags()), int64(file.Reg.GetPos()), holders[file.GetId()]})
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
