package held

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/internal/errclass"
)

var errTooMuchContent = errors.New("too much content")

func (s *surveying) noteLink(l link) error {
	// The file is pinned, because a running program can reuse the descriptor.
	pinned, err := os.OpenFile(l.path, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer func() { _ = pinned.Close() }()
	if name, err := os.Readlink(procPath(pinned)); err != nil || name != l.name {
		return err
	}
	st, err := statOf(int(pinned.Fd()))
	if err != nil {
		return err
	}
	on, key := s.view.mountOf(st), heldFile{st.Mnt_id, st.Ino}
	if on == nil || s.seen[key] {
		return nil
	}
	id, kind := fixups.Inode{Device: deviceOf(on), Inode: st.Ino}, st.Mode&unix.S_IFMT
	name, deleted := strings.CutSuffix(l.name, deletedSuffix)
	if deleted && s.view.shows(l.name, id) {
		name, deleted = l.name, false
	}
	m := s.layout.at(name)
	if !deleted && m.origin != fromVolume {
		return nil
	}
	s.seen[key] = true
	if st.Nlink == 0 && name != m.point {
		s.removed[id] = removedFile{name, kind == unix.S_IFDIR}
	}
	carried, unmovable := m.origin == fromTree && kind == unix.S_IFREG, errclass.UnsupportedFile
	if carried || kind == unix.S_IFDIR {
		unmovable = errclass.NeedsDroverRuntime
	}

	switch {
	case m.origin == fromVolume && kind == unix.S_IFREG:
		content, err := s.readContent(procPath(pinned))
		if errors.Is(err, errTooMuchContent) {
			s.refuse(errclass.UnsupportedFile, l.pid, "holds %q, which makes over %d bytes of open files in the kubelet's volumes", name, maxContentBytes)
			return nil
		}
		s.notes.Provided = append(s.notes.Provided, provided{id, name, content, fs.FileMode(st.Mode).Perm(), int(st.Uid), int(st.Gid)})
		return err
	case m.origin == fromVolume, on.FSType == "proc", on.FSType == "devpts", name == m.point:
		// The target needs no note on these. A removed subPath is noteMounts' concern.
	case on.FSType == "hugetlbfs":
		s.refuse(errclass.UnsupportedFile, l.pid, "holds %q, a removed file of huge pages", name)
	case s.ownOptions && kind == unix.S_IFDIR:
		s.notes.Nameless = append(s.notes.Nameless, nameless{ID: id, MountID: on.ID, Was: name, IsDir: true})
	case s.ownOptions && carried:
		s.notes.Nameless = append(s.notes.Nameless, nameless{ID: id, MountID: on.ID, Was: name, Content: fileID(st)})
		s.Unlinked[m.tree] = append(s.Unlinked[m.tree], files.Unlinked{ID: fileID(st), Link: l.path})
		s.UnlinkedBytes += int64(min(st.Size, st.Blocks*512))
	// The rest is left to CRIU. An overlay goes on counting a name in the image.
	case st.Nlink > 0:
		s.refuse(unmovable, l.pid, "holds %q, which was removed and lives on under another name or in the image", name)
	case st.Blocks*512 > criu.GhostLimit:
		s.refuse(unmovable, l.pid, "holds the removed file %q, which is larger than %d bytes", name, criu.GhostLimit)
	case kind != unix.S_IFDIR:
		s.Ghosts[fileID(st)] = Ghost{name, unmovable}
	}
	return nil
}

func fileID(st *unix.Statx_t) files.FileID {
	return files.FileID{Device: unix.Mkdev(st.Dev_major, st.Dev_minor), Inode: st.Ino}
}

// readContent reads a file that is to travel in the notes.
func (s *surveying) readContent(name string) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	content, err := io.ReadAll(io.LimitReader(file, int64(maxContentBytes-s.contentBytes+1)))
	if s.contentBytes+len(content) > maxContentBytes {
		return nil, errTooMuchContent
	}
	s.contentBytes += len(content)
	return content, err
}
