package files

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// handle is a file descriptor. Unlike os.File it costs no system call or
// finalizer of its own, which shows on trees of many small files.
type handle int

const noHandle handle = -1

func openRoot(path string) (handle, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return noHandle, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return handle(fd), nil
}

// open resolves path beneath h. It fails with ELOOP on a symbolic link (unless
// that is the last element, opened with O_PATH) and with EXDEV on a mount.
func (h handle) open(path string, flags int) (handle, error) {
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_CLOEXEC | unix.O_NOFOLLOW),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	if flags&unix.O_CREAT != 0 {
		how.Mode = 0o600
	}
	for {
		fd, err := unix.Openat2(int(h), path, &how)
		if err == nil {
			return handle(fd), nil
		}
		if !errors.Is(err, unix.EINTR) {
			return noHandle, err
		}
	}
}

func (h handle) openDir(path string) (handle, error) {
	return h.open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOATIME)
}

// pin holds whatever is at path without opening it for I/O, so that a FIFO or
// a device put there has no effect.
func (h handle) pin(path string) (handle, status, error) {
	return described(h.open(path, unix.O_PATH))
}

// described adds the status to the result of an open.
func described(pinned handle, err error) (handle, status, error) {
	if err != nil {
		return noHandle, status{}, err
	}
	st, err := pinned.stat("")
	if err != nil {
		pinned.close()
		return noHandle, status{}, err
	}
	return pinned, st, nil
}

// reopen opens a pinned regular file for I/O. It does not wait for a lease.
func (h handle) reopen(flags int) (handle, error) {
	fd, err := unix.Open(h.procPath(), flags|unix.O_CLOEXEC|unix.O_NOATIME|unix.O_NONBLOCK, 0)
	return handle(fd), err
}

// procPath leads to h's inode itself, even if that is a symbolic link.
func (h handle) procPath() string {
	return "/proc/self/fd/" + strconv.Itoa(int(h))
}

func (h handle) close() {
	if h != noHandle {
		_ = unix.Close(int(h)) // local file systems report no write error here
	}
}

const listBytes = 8 << 10

var listBuffers = sync.Pool{New: func() any { return new([listBytes]byte) }}

// List calls visit for each name in a directory that was just opened, with the inode number that
// os.ReadDir withholds. The name is good only during the call.
func List(dir int, visit func(name []byte, inode uint64, mayBeDir bool) error) error {
	const lengthAt, typeAt, nameAt = 16, 18, 19 // in struct linux_dirent64
	buf := listBuffers.Get().(*[listBytes]byte)
	defer listBuffers.Put(buf)
	for {
		n, err := unix.Getdents(dir, buf[:])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || n == 0 {
			return err
		}
		for rest := buf[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[lengthAt:]):] {
			name := rest[nameAt : nameAt+bytes.IndexByte(rest[nameAt:], 0)]
			if string(name) == "." || string(name) == ".." {
				continue
			}
			if err := visit(name, binary.NativeEndian.Uint64(rest), rest[typeAt] == unix.DT_DIR || rest[typeAt] == unix.DT_UNKNOWN); err != nil {
				return err
			}
		}
	}
}

func (h handle) names() (names []string, err error) {
	err = List(int(h), func(name []byte, _ uint64, _ bool) error { names = append(names, string(name)); return nil })
	return names, err
}

func (h handle) readlink(name string) (string, error) {
	var buf [unix.PathMax]byte
	n, err := unix.Readlinkat(int(h), name, buf[:])
	if err != nil {
		return "", err
	}
	return string(buf[:n]), nil
}

func (h handle) onFileSystem(magic int64) (bool, error) {
	var st unix.Statfs_t
	err := unix.Fstatfs(int(h), &st)
	return st.Type == magic, err
}

// status is the part of an inode's state that one system call returns.
type status struct {
	id              FileID
	size, allocated int64
	atime, mtime    timestamp
	ctime           nanoseconds
	mode, uid, gid  uint32
	links           uint32
	mountRoot       bool
}

func (s *status) format() uint32 { return s.mode & unix.S_IFMT }

func (s *status) isDevice() bool {
	return s.format() == unix.S_IFCHR || s.format() == unix.S_IFBLK
}

// stat describes one name in the directory h, or h itself if name is empty.
func (h handle) stat(name string) (status, error) {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_NO_AUTOMOUNT | unix.AT_EMPTY_PATH | unix.AT_STATX_DONT_SYNC
	var st unix.Statx_t
	if err := unix.Statx(int(h), name, flags, unix.STATX_BASIC_STATS, &st); err != nil {
		return status{}, err
	}
	return status{
		id:        FileID{Device: unix.Mkdev(st.Dev_major, st.Dev_minor), Inode: st.Ino},
		size:      int64(st.Size),
		allocated: int64(st.Blocks) * 512,
		atime:     timestamp{st.Atime.Sec, int64(st.Atime.Nsec)},
		mtime:     timestamp{st.Mtime.Sec, int64(st.Mtime.Nsec)},
		ctime:     nanoseconds(st.Ctime.Sec*1e9 + int64(st.Ctime.Nsec)),
		mode:      uint32(st.Mode),
		uid:       st.Uid,
		gid:       st.Gid,
		links:     st.Nlink,
		mountRoot: st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
	}, nil
}

// rootPath is the root's own path. All others are relative to it, and clean.
const rootPath = "."

func join(dir, name string) string {
	if dir == rootPath {
		return name
	}
	return dir + "/" + name
}

func split(path string) (dir, name string) {
	if i := strings.LastIndexByte(path, '/'); i >= 0 {
		return path[:i], path[i+1:]
	}
	return rootPath, path
}
