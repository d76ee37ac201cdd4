package fixups

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/fown"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/memfd"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/vma"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory/segments"
)

// CRIU has no option to leave out shared memory. So the mappings of a segment that was pre-copied are
// taken out of the smaps that it reads, and added to its images as those of a memfd to inherit.

// advice holds the flags in smaps that a restore sets with madvise.
var advice = map[string]uint64{
	"sr": unix.MADV_SEQUENTIAL, "rr": unix.MADV_RANDOM, "dc": unix.MADV_DONTFORK, "dd": unix.MADV_DONTDUMP,
	"hg": unix.MADV_HUGEPAGE, "nh": unix.MADV_NOHUGEPAGE,
}

// listing is a mapping in an abridged smaps.
type listing struct {
	text               string
	start, end, offset uint64
	permissions        string
	flags              []string
	// segment is 0 for a mapping of anything else.
	segment segments.ID
}

func listings(smaps string) (all []listing) {
	for lines := range slices.Chunk(slices.Collect(strings.Lines(smaps)), 2) {
		l := listing{text: strings.Join(lines, ""), flags: strings.Fields(lines[len(lines)-1])}
		if heading := strings.TrimSuffix(lines[0], "\n"); strings.HasSuffix(heading, " (deleted)") {
			var major, minor uint32
			var inode uint64
			_, _ = fmt.Sscanf(heading, "%x-%x %s %x %x:%x %d", &l.start, &l.end, &l.permissions, &l.offset, &major, &minor, &inode)
			_, path, _ := strings.Cut(heading, "/")
			l.segment = segments.IDOf("/"+path, unix.Mkdev(major, minor), inode)
		}
		all = append(all, l)
	}
	return all
}

// plain reports whether the mapping is shared, may be written, and is not locked.
func (l listing) plain() bool {
	return slices.Contains(l.flags, "sh") && slices.Contains(l.flags, "mw") && !slices.Contains(l.flags, "lo")
}

func (l listing) entry(fileID uint32) *vma.VmaEntry {
	var protection uint32
	for i, bit := range []uint32{unix.PROT_READ, unix.PROT_WRITE, unix.PROT_EXEC} {
		if l.permissions[i] != '-' {
			protection |= bit
		}
	}
	var advised uint64
	for _, flag := range l.flags {
		if bit, ok := advice[flag]; ok {
			advised |= 1 << bit
		}
	}
	return &vma.VmaEntry{
		Start: &l.start, End: &l.end, Pgoff: &l.offset, Shmid: new(uint64(fileID)), Prot: &protection, Madv: &advised,
		Flags: new(uint32(unix.MAP_SHARED)), Fd: new(int64(-1)), Fdflags: new(uint32(unix.O_RDWR)),
		Status: new(uint32(image.MappingRegular | image.MappingSharedFile | image.MappingMemfd)),
	}
}

// omission holds the sizes of the segments that a dump leaves out.
type omission map[segments.ID]int64

// narrow gives up each segment that the process maps in a way that only CRIU restores.
func (o omission) narrow(a *abridgement) {
	if len(o) == 0 {
		return
	}
	for _, l := range listings(a.smaps) {
		if !l.plain() {
			delete(o, l.segment)
		}
	}
}

// split returns the smaps that CRIU is to read, and the mappings that it lacks.
func (o omission) split(smaps string) (shown string, hidden []listing) {
	if len(o) == 0 {
		return smaps, nil
	}
	var out strings.Builder
	for _, l := range listings(smaps) {
		if _, omitted := o[l.segment]; omitted {
			hidden = append(hidden, l)
		} else {
			out.WriteString(l.text)
		}
	}
	return out.String(), hidden
}

// complete adds the segments to the images.
func (o omission) complete(dir image.Dir, abridged []*abridgement) error {
	if len(o) == 0 {
		return nil
	}
	fileIDs, err := o.addFiles(dir)
	if err != nil {
		return err
	}
	for _, a := range abridged {
		if len(a.hidden) == 0 {
			continue
		}
		err := image.Rewrite(dir.File("mm-%d", a.innerPid), func(spaces []*mm.MmEntry) ([]*mm.MmEntry, error) {
			for _, space := range spaces {
				for _, l := range a.hidden {
					space.Vmas = append(space.Vmas, l.entry(fileIDs[l.segment]))
				}
				slices.SortFunc(space.Vmas, func(a, b *vma.VmaEntry) int { return cmp.Compare(a.GetStart(), b.GetStart()) })
			}
			return spaces, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// addFiles gives each segment a memfd without content. A CRIU that inherits none for it fails.
func (o omission) addFiles(dir image.Dir) (fileIDs map[segments.ID]uint32, err error) {
	_, inodes, err := image.Read[memfd.MemfdInodeEntry](dir.File("memfd"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	header, files, err := image.Read[fdinfo.FileEntry](dir.File("files"))
	if err != nil {
		return nil, err
	}
	var lastInode, lastFile uint32
	for _, inode := range inodes {
		lastInode = max(lastInode, uint32(inode.GetInodeId()))
	}
	for _, file := range files {
		lastFile = max(lastFile, file.GetId())
	}
	fileIDs = map[segments.ID]uint32{}
	for _, id := range slices.Sorted(maps.Keys(o)) {
		if len(dir.Find(fmt.Sprint("pagemap-shmem-", id))) > 0 {
			return nil, fmt.Errorf("CRIU has found shared memory %d in use other than by a mapping, such as on its way through a socket", id)
		}
		lastInode, lastFile = lastInode+1, lastFile+1
		fileIDs[id] = lastFile
		zero := new(uint32(0))
		inodes = append(inodes, &memfd.MemfdInodeEntry{
			InodeId: new(uint64(lastInode)), Name: new(id.Key()), Size: new(uint64(o[id])), Shmid: new(uint32(id)),
			Uid: zero, Gid: zero, Seals: new(uint32(unix.F_SEAL_SEAL)),
		})
		files = append(files, &fdinfo.FileEntry{Type: fdinfo.FdTypes_MEMFD.Enum(), Id: new(lastFile), Memfd: &memfd.MemfdFileEntry{
			Id: new(lastFile), InodeId: new(lastInode), Flags: new(uint32(unix.O_RDWR)), Pos: new(uint64(0)),
			Fown: &fown.FownEntry{Uid: zero, Euid: zero, Signum: zero, PidType: zero, Pid: zero},
		}})
	}
	return fileIDs, errors.Join(image.Write(dir.File("memfd"), image.MemfdHeader, inodes), image.Write(dir.File("files"), header, files))
}
