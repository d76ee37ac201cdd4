package held

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

const inotifyLink = "anon_inode:inotify"

// watcher is one of the inotify instances that watch an inode.
type watcher struct {
	pid, fd int
	// line is the watch in its fdinfo.
	line string
}

func (s *surveying) listWatches(pid, fd int) error {
	w := watcher{pid: pid, fd: fd}
	info, err := proc.Info(pid, fd)
	if err != nil {
		return err
	}
	status, err := proc.StatusOf(pid)
	if err != nil {
		return err
	}
	instance := proc.Descriptor{Pid: status.InnerID(), Fd: fd}
	for w.line = range strings.Lines(info) {
		var id fixups.Inode
		var number, mask uint32
		if _, err := fmt.Sscanf(w.line, "inotify wd:%x ino:%x sdev:%x mask:%x", &number, &id.Inode, &id.Device, &mask); err != nil {
			continue
		}
		if mask&unix.IN_ONESHOT != 0 {
			s.refuse(errclass.UnsupportedFile, w.pid, "has an inotify watch with IN_ONESHOT")
		}
		if mask&unix.IN_EXCL_UNLINK != 0 {
			s.notes.LinkedOnly = append(s.notes.LinkedOnly, flaggedWatch{instance, int(number), id})
		}
		s.watchers[id] = w
	}

	return proc.BorrowIfOpen(pid, fd, func(own int) error {
		if length, _ := queue(own).length(); length > 0 {
			s.notes.Unread = append(s.notes.Unread, instance)
		}
		return nil
	})
}

// noteWatches finds a path for each watched inode.
func (s *surveying) noteWatches() {
	wanted := map[fixups.Inode]bool{}
	for id := range s.watchers {
		if known, ok := s.watched[id]; (!ok || !s.view.shows(known, id)) && s.removed[id].lastName == "" {
			delete(s.watched, id)
			wanted[id] = true
		}
	}
	// CRIU looks only in folders, so those come first.
	for _, folders := range []bool{true, false} {
		for _, m := range s.view.mounts {
			if watchesDevice(wanted, deviceOf(m)) && s.isFolder(m) == folders {
				s.view.search(m, wanted, s.watched)
			}
		}
	}
	for id, w := range s.watchers {
		last, removed := s.removed[id]
		note := watch{ID: id, IsRemovedFolder: last.isFolder}
		if !removed {
			note.Path = s.watched[id]
		}
		if class, problem := s.judgeWatch(note, last.lastName, w); problem != "" {
			// A running program may have given the watch up meanwhile.
			if info, _ := proc.Info(w.pid, w.fd); strings.Contains(info, w.line) {
				s.refuse(class, w.pid, "watches %s", problem)
			}
			continue
		}
		if m := s.layout.at(note.Path); m.origin == fromVolume || m.origin == fromSandbox {
			note.Digest = digest(m, note.Path)
		}
		s.notes.Watches = append(s.notes.Watches, note)
	}
}

func watchesDevice(wanted map[fixups.Inode]bool, device uint32) bool {
	for id := range wanted {
		if id.Device == device {
			return true
		}
	}
	return false
}

func (s *surveying) isFolder(m *mountinfo.Info) bool {
	st, err := s.view.stat(m.Mountpoint)
	return err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR
}

// judgeWatch foretells whether CRIU can dump a watch. It first opens the watch's
// file handle in each mounted folder of that file system. If none takes it, it
// asks for a path; if one does, it makes do without, except on tmpfs.
func (s *surveying) judgeWatch(w watch, lastName string, by watcher) (errclass.Class, string) {
	name := cmp.Or(w.Path, lastName)
	if name == "" {
		return errclass.UnsupportedFile, fmt.Sprintf("inode %d, which has no name in the container", w.ID.Inode)
	}
	if !strings.Contains(by.line, "f_handle:") {
		return errclass.UnsupportedFile, fmt.Sprintf("%q, for which this kernel shows no file handle (Linux 6.7 does)", name)
	}
	folder := s.folderWithHandles(w.ID.Device)
	if w.Path == "" {
		linkedOnly := slices.ContainsFunc(s.notes.LinkedOnly, func(flagged flaggedWatch) bool { return flagged.ID == w.ID })
		if folder == nil || folder.FSType == "tmpfs" || linkedOnly {
			return errclass.UnsupportedFile, fmt.Sprintf("%q, which has been removed", name)
		}
		return "", ""
	}
	st, err := s.view.stat(w.Path)
	switch {
	case err != nil: // The program still runs, and has just removed it.
	case st.Mode&unix.S_IFMT == unix.S_IFLNK:
		return errclass.UnsupportedFile, fmt.Sprintf("the symbolic link %q itself", name)
	case folder != nil && folder.FSType == "tmpfs" && st.Mode&unix.S_IFMT != unix.S_IFDIR && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0:
		return errclass.UnsupportedFile, fmt.Sprintf("%q, a subPath file of a volume in memory that is also mounted at %s", name, folder.Mountpoint)
	case folder == nil && st.Dev_major<<20|st.Dev_minor != w.ID.Device:
		return errclass.UnsupportedFile, fmt.Sprintf("%q, on a file system with more than one device number", name)
	case folder == nil && !s.ownOptions:
		return errclass.NeedsDroverRuntime, fmt.Sprintf("%q, which is not in a volume's folder", name)
	}
	return "", ""
}

// folderWithHandles returns a mounted folder in which files of a device can be opened by handle.
func (s *surveying) folderWithHandles(device uint32) *mountinfo.Info {
	if known, ok := s.folders[device]; ok {
		return known
	}
	s.folders[device] = nil
	i := slices.IndexFunc(s.view.mounts, func(m *mountinfo.Info) bool {
		if deviceOf(m) != device {
			return false
		}
		fd, err := s.view.open(m.Mountpoint, unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return false
		}
		defer func() { _ = unix.Close(fd) }()
		_, _, err = unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
		return err == nil
	})
	if i >= 0 {
		s.folders[device] = s.view.mounts[i]
	}
	return s.folders[device]
}
