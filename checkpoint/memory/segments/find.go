package segments

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// Processes are those of a container, and those of the pod's other containers.
type Processes struct{ Own, Others []int }

// found is a segment, with the link in /proc that leads to it.
type found struct{ name, link string }

// Device returns the device that holds all shared memory but that of huge pages.
var Device = sync.OnceValues(func() (uint64, error) {
	fd, err := unix.MemfdCreate("", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	return stat.Dev, err
})

// IDOf returns the segment that /proc describes so, or 0 for anything else. System V numbers its inodes itself.
func IDOf(path string, device, inode uint64) ID {
	shmem, err := Device()
	if _, isSegment := nameOf(path); !isSegment || err != nil || device != shmem {
		return 0
	}
	return ID(inode)
}

// nameOf returns the name for the memfd that will replace what /proc calls path.
func nameOf(path string) (name string, isSegment bool) {
	if path == "/dev/zero (deleted)" {
		return "", true
	}
	return strings.CutPrefix(strings.TrimSuffix(path, " (deleted)"), "/memfd:")
}

// find returns the segments that the container has mapped shared, and the pod in no other way.
// A process that ends meanwhile has none.
func (p Processes) find() map[ID]found {
	all, barred := map[ID]found{}, map[ID]bool{}
	eachMapping(p.Own, func(id ID, pid int, m *procfs.ProcMap) {
		name, _ := nameOf(m.Pathname)
		all[id] = found{name, proc.MappingLink(pid, m)}
		if !m.Perms.Shared {
			barred[id] = true
		}
	})
	if len(all) == 0 {
		return nil
	}
	eachMapping(p.Others, func(id ID, _ int, _ *procfs.ProcMap) { barred[id] = true })
	for _, pid := range slices.Concat(p.Own, p.Others) {
		barOpen(pid, barred)
	}
	maps.DeleteFunc(all, func(id ID, _ found) bool { return barred[id] })
	return all
}

func eachMapping(pids []int, visit func(id ID, pid int, m *procfs.ProcMap)) {
	for _, pid := range pids {
		mappings, _ := proc.Mappings(pid)
		for _, m := range mappings {
			if id := IDOf(m.Pathname, m.Dev, m.Inode); id != 0 {
				visit(id, pid, m)
			}
		}
	}
}

// barOpen adds the segments of which a process has a descriptor.
func barOpen(pid int, barred map[ID]bool) {
	for fd, path := range proc.Descriptors(pid) {
		var stat unix.Stat_t
		if _, isSegment := nameOf(path); isSegment && unix.Stat(proc.Link(pid, fd), &stat) == nil {
			barred[IDOf(path, stat.Dev, stat.Ino)] = true
		}
	}
}

// unknownSize is that of a segment which is no longer at its link.
const unknownSize = -1

// open returns no file for such a segment, nor for one that is small or ends within a page.
func (f found) open(id ID) (file *os.File, size int64) {
	pinned, err := unix.Open(f.link, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, unknownSize
	}
	defer func() { _ = unix.Close(pinned) }()
	var stat unix.Stat_t
	if shmem, _ := Device(); unix.Fstat(pinned, &stat) != nil || stat.Dev != shmem || ID(stat.Ino) != id {
		return nil, unknownSize
	} else if stat.Size < smallest || stat.Size%pageSize != 0 {
		return nil, stat.Size
	}
	file, _ = os.Open(fmt.Sprint("/proc/self/fd/", pinned))
	return file, stat.Size
}
