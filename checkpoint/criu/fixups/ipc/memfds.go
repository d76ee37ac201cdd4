package ipc

import (
	"fmt"
	"io"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/fdinfo"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/memfd"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
)

// memfdUse is an open file description of a memfd.
type memfdUse struct {
	container Container
	file      *memfd.MemfdFileEntry
	// mapping is where a process maps it, if one does.
	mapping *mapping
}

type mapping struct {
	pid        int
	start, end uint64
	writable   bool
}

// loan is a use of a memfd that the restore of another container makes.
type loan struct{ host, guest memfdUse }

func (l loan) name() string { return fmt.Sprint("drover-loan-", l.guest.file.GetId()) }

// lendMemfds leaves each memfd to the first container that has it, and rewrites the
// others' images to inherit it.
func lendMemfds(containers []Container) (map[Container][]loan, error) {
	loans := map[Container][]loan{}
	// hosts is by the memfd's inode on the source, which CRIU calls its shmid.
	hosts := map[uint32]memfdUse{}
	for _, c := range containers {
		if len(c.Images.Find("memfd")) == 0 {
			continue
		}
		header, inodes, err := image.Read[memfd.MemfdInodeEntry](c.Images.File("memfd"))
		if err != nil {
			return nil, err
		}
		byID, lastID := map[uint64]*memfd.MemfdInodeEntry{}, uint64(0)
		for _, inode := range inodes {
			byID[inode.GetInodeId()], lastID = inode, max(lastID, inode.GetInodeId())
		}
		mappings, err := memfdMappings(c.Images)
		if err != nil {
			return nil, err
		}
		filesHeader, files, err := image.Read[fdinfo.FileEntry](c.Images.File("files"))
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			inode := byID[uint64(file.GetMemfd().GetInodeId())]
			if file.Memfd == nil || inode == nil {
				continue
			}
			use := memfdUse{c, file.Memfd, mappings[file.GetId()]}
			if host, known := hosts[inode.GetShmid()]; !known {
				hosts[inode.GetShmid()] = use
			} else if host.container != c {
				// CRIU looks an inherited memfd up by name, so each use gets its own.
				l, alias := loan{host, use}, proto.CloneOf(inode)
				lastID++
				alias.InodeId, alias.Name, file.Memfd.InodeId = new(lastID), new(l.name()), new(uint32(lastID))
				inodes, loans[c] = append(inodes, alias), append(loans[c], l)
			}
		}
		if len(loans[c]) == 0 {
			continue
		}
		if err := image.Write(c.Images.File("memfd"), header, inodes); err != nil {
			return nil, err
		}
		if err := image.Write(c.Images.File("files"), filesHeader, files); err != nil {
			return nil, err
		}
	}
	return loans, nil
}

// memfdMappings returns a mapping of each mapped file description, by its ID, and a
// writable one if there is one.
func memfdMappings(dir image.Dir) (map[uint32]*mapping, error) {
	processes, err := dir.Processes()
	if err != nil {
		return nil, err
	}
	found := map[uint32]*mapping{}
	for _, process := range processes {
		spaces, err := image.Entries[mm.MmEntry](dir.File("mm-%d", process.GetPid()))
		if err != nil {
			return nil, err
		}
		for _, space := range spaces {
			for _, m := range space.GetVmas() {
				id, writable := uint32(m.GetShmid()), m.GetFdflags() == unix.O_RDWR
				if m.GetStatus()&image.MappingMemfd != 0 && (found[id] == nil || writable) {
					found[id] = &mapping{int(process.GetPid()), m.GetStart(), m.GetEnd(), writable}
				}
			}
		}
	}
	return found, nil
}

// open opens the memfd of the restored host as the guest had it.
func (l loan) open(restored restoredContainers) (int, error) {
	host, err := restored.of(l.host.container)
	if err != nil {
		return 0, err
	}
	descriptor := host.descriptors[l.host.file.GetId()]
	path := proc.Link(host.pids[descriptor.Pid], descriptor.Fd)
	if m := l.host.mapping; m != nil {
		path = fmt.Sprintf("/proc/%d/map_files/%x-%x", host.pids[m.pid], m.start, m.end)
	}
	flags := int(l.guest.file.GetFlags())
	if m := l.guest.mapping; m != nil && m.writable {
		flags = flags&^unix.O_ACCMODE | unix.O_RDWR
	}
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	if _, err := unix.Seek(fd, int64(l.guest.file.GetPos()), io.SeekStart); err != nil {
		_ = unix.Close(fd)
		return 0, err
	}
	return fd, nil
}
