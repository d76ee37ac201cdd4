package facade

import (
	"fmt"
	"maps"
	"slices"
	"sort"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/proc"
)

// kernelFileSystems number their files after what those stand for, which /proc shows too.
var kernelFileSystems = []int64{
	unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC, unix.DEVPTS_SUPER_MAGIC, unix.NSFS_MAGIC,
}

func identityOf(stat *unix.Stat_t) hook.Identity {
	return hook.Identity{Device: hook.DeviceOf(stat.Dev), Inode: stat.Ino}
}

func (s *Survey) noteFiles(p process, mappings []*procfs.ProcMap) error {
	for _, file := range p.descriptors {
		if err := s.noteDescriptor(p, file.Fd, file.Name); err != nil && !proc.Gone(err) {
			return err
		}
	}
	// The dynamic linker knows a library by its identity, and would load it twice.
	mapped := map[[2]uint64]bool{}
	for _, m := range mappings {
		if file := [2]uint64{m.Dev, m.Inode}; m.Inode != 0 && !mapped[file] && !isSharedMemory(m.Pathname) {
			mapped[file] = true
			if _, err := s.noteFile(proc.MappingLink(p.PID, m), holding{Pid: p.innerPid, Address: uint64(m.StartAddr), Mapped: true}); err != nil && !proc.Gone(err) {
				return err
			}
		}
	}
	return nil
}

// isSharedMemory covers the code that CRIU maps into a process during a dump.
func isSharedMemory(name string) bool {
	return slices.ContainsFunc([]string{"/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage"}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func (s *Survey) noteDescriptor(p process, fd int, name string) error {
	if !strings.HasPrefix(name, "/") {
		return nil
	}
	kind, err := s.noteFile(proc.Link(p.PID, fd), holding{Pid: p.innerPid, Fd: fd})
	switch {
	case err != nil:
		return err
	case kind == unix.S_IFREG && !isSharedMemory(name):
		s.need(p, NeedFileIdentity, fmt.Sprintf("has %q open, and may know it by its inode number", name))
	case kind == unix.S_IFDIR:
		return proc.BorrowIfOpen(p.PID, fd, func(own int) error { s.noteFolder(p, fd, hook.Folder(own), name); return nil })
	}
	return nil
}

// noteFile returns the file's type, or 0 if it is not one whose identity is kept.
func (s *Survey) noteFile(path string, how holding) (kind uint32, err error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return 0, err
	}
	id, kind := identityOf(&stat), stat.Mode&unix.S_IFMT
	kept, known := s.seen[id]
	if !known {
		var system unix.Statfs_t
		if err := unix.Statfs(path, &system); err != nil {
			return 0, err
		}
		kept = kind != unix.S_IFCHR && !slices.Contains(kernelFileSystems, system.Type)
		if s.seen[id] = kept; kept {
			s.notes.Files = append(s.notes.Files, heldFile{how, s.table.Shown(id)})
		}
	}
	if !kept {
		return 0, nil
	}
	return kind, nil
}

// identities gathers the restored files of a pod.
type identities struct {
	files, folders []disguise
}

type disguise struct {
	actual, shown hook.Identity
}

// find takes a frozen container's processes, by their inner pids.
func (all *identities) find(files []heldFile, pids map[int]int) error {
	mappings := map[int][]*procfs.ProcMap{}
	for _, file := range files {
		pid := pids[file.Holding.Pid]
		path := proc.Link(pid, file.Holding.Fd)
		if file.Holding.Mapped {
			if mappings[pid] == nil {
				mappings[pid], _ = proc.Mappings(pid)
			}
			i := sort.Search(len(mappings[pid]), func(i int) bool { return uint64(mappings[pid][i].EndAddr) > file.Holding.Address })
			if i == len(mappings[pid]) {
				return fmt.Errorf("process %d has no mapping at %#x", file.Holding.Pid, file.Holding.Address)
			}
			path = proc.MappingLink(pid, mappings[pid][i])
		}
		var stat unix.Stat_t
		if err := unix.Stat(path, &stat); err != nil {
			return fmt.Errorf("find a file of process %d at %s: %w", file.Holding.Pid, path, err)
		}
		d := disguise{identityOf(&stat), file.Shown}
		if all.files = append(all.files, d); stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			all.folders = append(all.folders, d)
		}
	}
	return nil
}

// addTo keeps the whole device of an open folder, which would otherwise look like a mount point.
func (all *identities) addTo(entries *hook.Entries) {
	devices := permute(len(all.folders), func(i int) (hook.Device, hook.Device) {
		return all.folders[i].actual.Device, all.folders[i].shown.Device
	})
	for actual, shown := range devices {
		entries.ShowDevice(actual, shown)
	}
	for actual, shown := range permute(len(all.files), func(i int) (hook.Identity, hook.Identity) {
		id := all.files[i].actual
		if device, changes := devices[id.Device]; changes {
			id.Device = device
		}
		return id, all.files[i].shown
	}) {
		entries.ShowFile(actual, shown)
	}
}

// permute returns a permutation that has the given pairs, but for those that contradict earlier ones, and
// leaves out what it does not change. So no two files are ever shown alike: one that has a number which
// is shown for another gets a number that has become free.
func permute[T comparable](count int, pair func(int) (from, to T)) map[T]T {
	forward, backward := map[T]T{}, map[T]T{}
	for i := range count {
		from, to := pair(i)
		_, fromTaken := forward[from]
		if _, toTaken := backward[to]; !fromTaken && !toTaken {
			forward[from], backward[to] = to, from
		}
	}
	for end := range backward {
		if _, continues := forward[end]; continues {
			continue
		}
		start := end
		for earlier, ok := backward[start]; ok; earlier, ok = backward[start] {
			start = earlier
		}
		forward[end] = start
	}
	maps.DeleteFunc(forward, func(from, to T) bool { return from == to })
	return forward
}
