package segments

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Processes are those of a container, and those of the pod's other containers.
type Processes struct{ Own, Others []int }

// found is a segment, with the link in /proc that leads to it.
type found struct{ name, link string }

// device holds all shared memory but that of huge pages.
var device = sync.OnceValues(func() (uint64, error) {
	fd, err := unix.MemfdCreate("", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	return stat.Dev, err
})

// nameOf returns the name for the memfd that will replace what /proc calls path.
func nameOf(path string) (name string, isSegment bool) {
	if path == "/dev/zero (deleted)" {
		return "", true
	}
	return strings.CutPrefix(strings.TrimSuffix(path, " (deleted)"), "/memfd:")
}

// find returns the segments that the container has mapped shared, and the pod in no other way.
// A process that ends meanwhile has none.
func (p Processes) find() (map[ID]found, error) {
	shmem, err := device()
	if err != nil {
		return nil, err
	}
	all, barred := map[ID]found{}, map[ID]bool{}
	eachMapping(p.Own, shmem, func(pid int, m *procfs.ProcMap) {
		if name, isSegment := nameOf(m.Pathname); isSegment && m.Perms.Shared {
			all[ID(m.Inode)] = found{name, fmt.Sprintf("/proc/%d/map_files/%x-%x", pid, m.StartAddr, m.EndAddr)}
		} else {
			barred[ID(m.Inode)] = true
		}
	})
	if len(all) == 0 {
		return all, nil
	}
	eachMapping(p.Others, shmem, func(_ int, m *procfs.ProcMap) { barred[ID(m.Inode)] = true })
	for _, pids := range [][]int{p.Own, p.Others} {
		for _, pid := range pids {
			barOpen(pid, barred)
		}
	}
	for id := range barred {
		delete(all, id)
	}
	return all, nil
}

func eachMapping(pids []int, device uint64, visit func(pid int, m *procfs.ProcMap)) {
	for _, pid := range pids {
		proc, _ := procfs.NewProc(pid)
		mappings, _ := proc.ProcMaps()
		for _, m := range mappings {
			if m.Dev == device {
				visit(pid, m)
			}
		}
	}
}

// barOpen adds the segments of which a process has a descriptor.
func barOpen(pid int, barred map[ID]bool) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path, _ := os.Readlink(dir + entry.Name())
		var stat unix.Stat_t
		if _, isSegment := nameOf(path); isSegment && unix.Stat(dir+entry.Name(), &stat) == nil {
			barred[ID(stat.Ino)] = true
		}
	}
}

// open returns nil for a segment that is small, ends within a page, or is no longer at its link.
func (f found) open(id ID) (file *os.File, size int64) {
	pinned, err := unix.Open(f.link, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, 0
	}
	defer func() { _ = unix.Close(pinned) }()
	var stat unix.Stat_t
	if shmem, _ := device(); unix.Fstat(pinned, &stat) != nil || stat.Dev != shmem || ID(stat.Ino) != id ||
		stat.Size < smallest || stat.Size%pageSize != 0 {
		return nil, 0
	}
	file, _ = os.Open(fmt.Sprint("/proc/self/fd/", pinned))
	return file, stat.Size
}
