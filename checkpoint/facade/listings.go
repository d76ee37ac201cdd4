package facade

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/facade/hook"
	"drover.dev/drover/checkpoint/proc"
)

// A position in a folder means something only to the file system that gave it: ext4's is a hash with a
// seed of its own, and tmpfs's a serial number. So the source notes which names are still to come.

// openFolder is a description on the source.
type openFolder struct {
	pid, innerPid, fd int
	inode             uint64
}

func (s *Survey) noteFolder(p process, fd int, f hook.Folder, name string) {
	// Both fail for O_PATH.
	position, _ := f.Position()
	known, _ := f.Listing()
	if position <= 0 && !s.table.Filters(known) || slices.ContainsFunc(s.folders, func(other openFolder) bool {
		return other.inode == known.Folder && proc.SameDescription(p.PID, fd, other.pid, other.fd)
	}) {
		return
	}
	s.folders = append(s.folders, openFolder{p.PID, p.innerPid, fd, known.Folder})
	s.need(p, NeedFileIdentity, fmt.Sprintf("is listing %q", name))
}

func (o openFolder) remaining(table hook.Table) (names []hook.Name, err error) {
	f, err := hook.BorrowFolder(o.pid, o.fd)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var system unix.Statfs_t
	position, err := f.Position()
	known, unknown := f.Listing()
	if err := errors.Join(err, unknown, unix.Fstatfs(int(f), &system)); err != nil {
		return nil, err
	}
	entries, err := entriesAfter(f, position, system.Type)
	filtered := table.Filters(known)
	for _, e := range entries {
		if !filtered || table.Yields(known, e.Name) {
			names = append(names, e.Name)
		}
	}
	return names, err
}

// entriesAfter returns what f has yet to yield, and leaves it before them.
func entriesAfter(f hook.Folder, position, system int64) ([]hook.Entry, error) {
	// An overlay keeps a list for each description, which only that one can read.
	if system == unix.OVERLAYFS_SUPER_MAGIC {
		entries, err := f.Entries(position)
		return entries, errors.Join(err, f.SeekTo(position))
	}
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", f), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOATIME|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	fresh := hook.Folder(fd)
	defer fresh.Close()
	if system != unix.TMPFS_MAGIC && system != unix.RAMFS_MAGIC {
		return fresh.Entries(position)
	}
	// Before Linux 6.6 such a description has a cursor among the names, while a seek counts those that exist now.
	all, err := fresh.Entries(0)
	if err != nil {
		return nil, err
	}
	entries, err := f.Entries(position)
	if len(entries) == 0 {
		return nil, err
	}
	if i := slices.IndexFunc(all, func(e hook.Entry) bool { return e.Name == entries[0].Name }); i >= 0 {
		position = all[i].Position
	}
	// A seek to the present position would leave the cursor at the end.
	return entries, errors.Join(err, f.SeekTo(0), f.SeekTo(position))
}

// listings counts the filters of a pod's restored ones, by the inode number of their folder.
type listings map[uint64]uint32

// resume puts a restored description before the first entry that it has yet to yield, and filters what follows if it must.
func (tags listings) resume(l listing, pid int, table *hook.Entries) error {
	f, err := hook.BorrowFolder(pid, l.Fd)
	if err != nil {
		return err
	}
	defer f.Close()
	entries, err := f.Entries(0)
	if err != nil {
		return err
	}
	remaining := map[hook.Name]bool{}
	for _, name := range l.Remaining {
		remaining[name] = true
	}
	first := slices.IndexFunc(entries, func(e hook.Entry) bool { return remaining[e.Name] })
	var own hook.Listing
	if first >= 0 {
		if err := f.SeekTo(entries[first].Position); err != nil {
			return err
		}
		if slices.ContainsFunc(entries[first:], func(e hook.Entry) bool { return !remaining[e.Name] }) {
			if own, err = f.Listing(); err != nil {
				return err
			}
			tags[own.Folder]++
			if own.Tag = tags[own.Folder]; own.Tag > hook.MaxTag {
				return fmt.Errorf("one folder is being listed over %d times at once", hook.MaxTag)
			}
			table.Filter(own, l.Remaining)
		}
	}
	_, err = unix.FcntlInt(uintptr(f), unix.F_SETSIG, int(own.Tag))
	return err
}
