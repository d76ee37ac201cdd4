package held

import (
	"fmt"
	"path"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
)

// view is a running container's mount namespace.
type view struct {
	root   int
	mounts []*mountinfo.Info
}

func openView(pid int) (*view, error) {
	mounts, err := proc.Mounts(pid)
	if err != nil {
		return nil, err
	}
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", pid), unix.O_PATH|unix.O_CLOEXEC, 0)
	return &view{root, mounts}, err
}

func (v *view) close() { _ = unix.Close(v.root) }

// mountOf returns nil for a file that is on no mount of the container, such as a memfd.
func (v *view) mountOf(st *unix.Statx_t) *mountinfo.Info {
	if i := slices.IndexFunc(v.mounts, func(m *mountinfo.Info) bool { return uint64(m.ID) == st.Mnt_id }); i >= 0 {
		return v.mounts[i]
	}
	return nil
}

func deviceOf(m *mountinfo.Info) uint32 { return uint32(m.Major)<<20 | uint32(m.Minor) }

func (v *view) open(inside string, flags uint64) (int, error) {
	return unix.Openat2(v.root, inside, &unix.OpenHow{
		Flags: flags | unix.O_CLOEXEC | unix.O_NOFOLLOW, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS,
	})
}

func statOf(fd int) (*unix.Statx_t, error) {
	st := &unix.Statx_t{}
	return st, unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, st)
}

// stat follows no symbolic link.
func (v *view) stat(inside string) (*unix.Statx_t, error) {
	fd, err := v.open(inside, unix.O_PATH)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }()
	return statOf(fd)
}

// shows reports whether a path leads to an inode.
func (v *view) shows(inside string, id fixups.Inode) bool {
	st, err := v.stat(inside)
	if err != nil || st.Ino != id.Inode {
		return false
	}
	m := v.mountOf(st)
	return m != nil && deviceOf(m) == id.Device
}

// search looks for inodes in one mount, nearest first. It
// moves each that it finds from wanted to found. The kernel has no way from an
// inode to its names that works on an overlay.
func (v *view) search(m *mountinfo.Info, wanted map[fixups.Inode]bool, found map[fixups.Inode]string) {
	offer := func(inside string, inode uint64) {
		if id := (fixups.Inode{Device: deviceOf(m), Inode: inode}); wanted[id] && v.shows(inside, id) {
			found[id] = inside
			delete(wanted, id)
		}
	}
	for queue := []string{m.Mountpoint}; len(queue) > 0 && len(wanted) > 0; queue = queue[1:] {
		dir := queue[0]
		st, err := v.stat(dir)
		if err != nil || st.Mnt_id != uint64(m.ID) {
			continue // What the program removes meanwhile has no name to find.
		}
		offer(dir, st.Ino)
		fd, err := v.open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOATIME)
		if err != nil {
			continue
		}
		_ = files.List(fd, func(name []byte, inode uint64, mayBeDir bool) error {
			if mayBeDir {
				queue = append(queue, path.Join(dir, string(name)))
			} else if wanted[fixups.Inode{Device: deviceOf(m), Inode: inode}] {
				offer(path.Join(dir, string(name)), inode)
			}
			return nil
		})
		_ = unix.Close(fd)
	}
}
