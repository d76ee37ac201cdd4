package sockets

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/reach"
)

// socketFile is the file of a Unix socket that was renamed or linked after bind, as the JVM's attach
// listener is. CRIU binds the socket to its first name, and the names that clients use lead nowhere.
type socketFile struct {
	// Socket is the socket's own inode.
	Socket uint64
	Bound  string
	// Names are all that the file has now.
	Names []string
}

// socketNames finds a container's socketFiles.
type socketNames struct {
	of    reach.Container
	moved []socketFile
}

func (s *socketNames) add(fd int) error {
	bound, err := boundPath(fd)
	if bound == "" || err != nil {
		return err
	}
	file, err := reach.OpenSocketFile(fd)
	if err != nil {
		return err
	}
	defer reach.Close(file)
	var socket, stat unix.Stat_t
	now, err := os.Readlink(reach.LinkOf(file))
	if err := errors.Join(err, unix.Fstat(fd, &socket), unix.Fstat(file, &stat)); err != nil || stat.Nlink == 0 {
		return err
	}
	if !path.IsAbs(bound) {
		if stat.Nlink > 1 || path.Base(now) != path.Base(bound) {
			return reach.Refusal(fmt.Sprintf("has a Unix socket that was bound to the relative name %q, and is now %q", bound, now))
		}
		return nil
	}
	first, err := statIn(s.of, bound)
	kept := err == nil && isSameFile(first, stat)
	if kept && stat.Nlink == 1 {
		return nil
	}
	names := namesOf(s.of, stat, strings.TrimSuffix(now, " (deleted)"))
	_, folderErr := statIn(s.of, path.Dir(bound)+"/.")
	switch {
	case len(names) != int(stat.Nlink):
		return reach.Refusal(fmt.Sprintf("has a Unix socket that was bound to %q, and has a name in another folder", bound))
	case !kept && (!errors.Is(err, fs.ErrNotExist) || folderErr != nil), slices.ContainsFunc(s.moved, func(f socketFile) bool { return f.Bound == bound }):
		return reach.Refusal(fmt.Sprintf("has the Unix socket %q, which cannot be bound to its first name %q again", names[0], bound))
	}
	s.moved = append(s.moved, socketFile{socket.Ino, bound, names})
	return nil
}

// boundPath returns "" unless CRIU will bind the socket to a path.
func boundPath(fd int) (string, error) {
	name, err := addressOf(fd)
	if !name.isPath() || err != nil {
		return "", err
	}
	style, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if _, unconnected := unix.Getpeername(fd); unconnected == nil && style != unix.SOCK_DGRAM {
		return "", err
	}
	return name.path(), err
}

func isSameFile(a, b unix.Stat_t) bool { return a.Dev == b.Dev && a.Ino == b.Ino }

// statIn does not follow a link at the end of the path.
func statIn(c reach.Container, name string) (stat unix.Stat_t, err error) {
	fd, err := c.Open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return stat, err
	}
	defer reach.Close(fd)
	return stat, unix.Fstat(fd, &stat)
}

// namesOf looks for a file under the name that the kernel knows, and beside it.
func namesOf(c reach.Container, file unix.Stat_t, known string) (names []string) {
	if stat, err := statIn(c, known); err == nil && isSameFile(stat, file) && file.Nlink == 1 {
		return []string{known}
	}
	fd, err := c.Open(path.Dir(known), unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	folder := os.NewFile(uintptr(fd), path.Dir(known))
	defer func() { _ = folder.Close() }()
	entries, _ := folder.ReadDir(-1)
	for _, entry := range entries {
		var stat unix.Stat_t
		if entry.Type() == fs.ModeSocket && unix.Fstatat(fd, entry.Name(), &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && isSameFile(stat, file) {
			names = append(names, path.Join(folder.Name(), entry.Name()))
		}
	}
	return names
}

// placeSocketFiles puts each file that CRIU has made in the place of the dead copies that came with the pod's files.
func placeSocketFiles(c reach.Container, moved []socketFile) error {
	for _, f := range moved {
		if err := placeSocketFile(c, f); err != nil {
			return fmt.Errorf("give the Unix socket %q its names %q: %w", f.Bound, f.Names, err)
		}
	}
	return nil
}

func placeSocketFile(c reach.Container, f socketFile) error {
	live, err := statIn(c, f.Bound)
	if err != nil {
		return err
	} else if live.Mode&unix.S_IFMT != unix.S_IFSOCK || len(f.Names) == 0 {
		return unix.ENOTSOCK
	}
	kept := slices.ContainsFunc(f.Names, func(name string) bool { stat, _ := statIn(c, name); return isSameFile(stat, live) })
	from := f.Bound
	for _, name := range f.Names {
		dead, err := statIn(c, name)
		if isSameFile(dead, live) {
			continue
		} else if err == nil && dead.Mode&unix.S_IFMT != unix.S_IFSOCK {
			return unix.EEXIST
		}
		err = inFolders(c, from, name, func(fromFolder, toFolder int) error {
			old, wanted := path.Base(from), path.Base(name)
			if dead.Ino != 0 {
				if err := errors.Join(unix.UtimesNanoAt(fromFolder, old, []unix.Timespec{dead.Atim, dead.Mtim}, unix.AT_SYMLINK_NOFOLLOW), unix.Unlinkat(toFolder, wanted, 0)); err != nil {
					return err
				}
			}
			if kept {
				return unix.Linkat(fromFolder, old, toFolder, wanted, 0)
			}
			return unix.Renameat(fromFolder, old, toFolder, wanted)
		})
		if err != nil {
			return err
		}
		from, kept = name, true
	}
	return nil
}

// inFolders calls change with the folders of two paths, and keeps the second one's times.
func inFolders(c reach.Container, from, to string, change func(fromFolder, toFolder int) error) error {
	var folders [2]int
	for i, name := range []string{from, to} {
		fd, err := c.Open(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer reach.Close(fd)
		folders[i] = fd
	}
	var before unix.Stat_t
	if err := unix.Fstat(folders[1], &before); err != nil {
		return err
	}
	return errors.Join(change(folders[0], folders[1]), unix.UtimesNanoAt(folders[1], ".", []unix.Timespec{before.Atim, before.Mtim}, 0))
}
