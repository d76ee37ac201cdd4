package main

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// populate makes a folder with one of everything.
func populate(args []string) (string, error) {
	at := func(name string) string { return filepath.Join(args[0], name) }
	random := func() []byte { return []byte(strings.Repeat(rand.Text(), 4000)) }
	if err := os.MkdirAll(at("deep/er"), 0o750); err != nil {
		return "", err
	}
	sparse, err := os.Create(at("sparse"))
	if err != nil {
		return "", err
	}
	_, err = sparse.WriteAt(random(), 4<<20)
	errs := []error{
		err, sparse.Truncate(64 << 20), sparse.Close(),
		os.WriteFile(at("data"), random(), 0o600), os.WriteFile(at("doomed"), random(), 0o644), os.WriteFile(at("deep/er/\xff \n"), nil, 0o400),
		os.Link(at("data"), at("deep/link")), os.Symlink("../data", at("deep/symlink")), os.Symlink("/nowhere", at("dangling")),
		unix.Mkfifo(at("fifo"), 0o620), unix.Mknod(at("socket"), unix.S_IFSOCK|0o755, 0),
		os.Chown(at("data"), 7, 8), os.Lchown(at("dangling"), 9, 10), unix.Chmod(at("data"), 0o4751), unix.Chmod(at("deep"), 0o3770),
	}
	for _, name := range []string{"data", "deep"} {
		// A tmpfs has these only since Linux 6.6.
		if err := unix.Setxattr(at(name), "user.note", []byte(rand.Text()), 0); !errors.Is(err, unix.ENOTSUP) {
			errs = append(errs, err)
		}
	}
	for i, name := range []string{"data", "dangling", "fifo", "deep"} {
		when := unix.Timespec{Sec: 1_000_000_000, Nsec: 123_456_789 + int64(i)}
		errs = append(errs, unix.UtimesNanoAt(unix.AT_FDCWD, at(name), []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW))
	}
	return "", errors.Join(errs...)
}

// crowd adds files to a folder: from which number, and how many.
func crowd(args []string) (string, error) {
	first, errFirst := strconv.Atoi(args[1])
	count, errCount := strconv.Atoi(args[2])
	err := errors.Join(errFirst, errCount)
	for i := first; i < first+count && err == nil; i++ {
		dir := fmt.Sprintf("%s/%d", args[0], i/1000)
		err = errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(fmt.Sprintf("%s/%d", dir, i), []byte(strings.Repeat(rand.Text(), 8)), 0o644))
	}
	return "", err
}

// describe prints all that must arrive of a tree, a line for each name. It enters no other mount.
func describe(args []string) (string, error) {
	var out strings.Builder
	firstNames := map[uint64]string{}
	err := filepath.WalkDir(args[0], func(path string, entry fs.DirEntry, err error) error {
		var st unix.Statx_t
		if err := errors.Join(err, unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS, &st)); err != nil {
			return err
		}
		if path != args[0] && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		attributes, err := describeXattrs(path)
		fmt.Fprintf(&out, "%q %o %d:%d %d.%09d %q", path, st.Mode, st.Uid, st.Gid, st.Mtime.Sec, st.Mtime.Nsec, attributes)
		if !entry.IsDir() {
			if firstNames[st.Ino] == "" {
				firstNames[st.Ino] = path
			}
			detail, detailErr := describeDetail(path, entry)
			fmt.Fprintf(&out, " size %d, %d links =%q %s", st.Size, st.Nlink, firstNames[st.Ino], detail)
			err = errors.Join(err, detailErr)
		}
		out.WriteByte('\n')
		return err
	})
	return out.String(), err
}

func describeDetail(path string, entry fs.DirEntry) (string, error) {
	if entry.Type() == fs.ModeSymlink {
		return os.Readlink(path)
	}
	if !entry.Type().IsRegular() {
		return "", nil
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	return describeContent(file)
}

func describeXattrs(path string) ([]string, error) {
	buf := make([]byte, 1024)
	n, err := unix.Llistxattr(path, buf)
	if err != nil {
		return nil, err
	}
	var attributes []string
	for _, name := range strings.FieldsFunc(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Lgetxattr(path, name, buf); err != nil {
			return nil, err
		}
		attributes = append(attributes, name+"="+string(buf[:n]))
	}
	slices.Sort(attributes)
	return attributes, nil
}

// describeContent lists the extents with their hashes, and leaves the position as it is.
func describeContent(file *os.File) (string, error) {
	position, _ := file.Seek(0, io.SeekCurrent)
	defer func() { _, _ = file.Seek(position, io.SeekStart) }()
	var extents []string
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return strings.Join(extents, " "), nil
		} else if err != nil {
			return "", err
		}
		if end, err = file.Seek(start, unix.SEEK_HOLE); err != nil {
			return "", err
		}
		hash := sha256.New()
		if _, err := io.Copy(hash, io.NewSectionReader(file, start, end-start)); err != nil {
			return "", err
		}
		extents = append(extents, fmt.Sprintf("%d-%d:%.8x", start, end, hash.Sum(nil)))
	}
}
