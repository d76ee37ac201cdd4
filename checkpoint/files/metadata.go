package files

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// maxXattrBytes bounds the names and values of one inode's extended attributes.
const maxXattrBytes = 256 << 10

type timestamp struct {
	Sec, Nsec int64
}

type xattr struct {
	Name, Value string
}

// metadata is all that is carried of an inode besides its type and content.
type metadata struct {
	Permissions  uint32
	UID, GID     uint32
	Atime, Mtime timestamp
	Xattrs       []xattr
}

// appendCompared appends all but the access time, so that different metadata gives different bytes.
func (m *metadata) appendCompared(to []byte) []byte {
	for _, number := range []int64{int64(m.Permissions), int64(m.UID), int64(m.GID), m.Mtime.Sec, m.Mtime.Nsec} {
		to = binary.AppendVarint(to, number)
	}
	for _, a := range m.Xattrs {
		for _, text := range []string{a.Name, a.Value} {
			to = append(binary.AppendVarint(to, int64(len(text))), text...)
		}
	}
	return to
}

// belongsToNode reports attributes that describe the node's storage or policy
// and not the file. They are never read, written or removed.
func belongsToNode(name string) bool {
	return name == "security.selinux" || strings.HasPrefix(name, "trusted.overlay.")
}

// readSized calls an xattr system call with a small buffer, and then if need
// be with the largest that the kernel fills.
func readSized(read func([]byte) (int, error)) (string, error) {
	buf := make([]byte, 256)
	n, err := read(buf)
	if errors.Is(err, unix.ERANGE) {
		buf = make([]byte, 64<<10)
		n, err = read(buf)
	}
	if err != nil {
		return "", err
	}
	return string(buf[:n]), nil
}

func (h handle) xattrNames() ([]string, error) {
	list, err := readSized(func(buf []byte) (int, error) { return unix.Listxattr(h.procPath(), buf) })
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, fmt.Errorf("list extended attributes: %w", err)
	}
	return strings.FieldsFunc(list, func(r rune) bool { return r == 0 }), nil
}

// xattrs reads the attributes to carry, sorted by name.
func (h handle) xattrs(path string) ([]xattr, error) {
	names, err := h.xattrNames()
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	var attrs []xattr
	total := 0
	for _, name := range slices.DeleteFunc(names, belongsToNode) {
		value, err := readSized(func(buf []byte) (int, error) { return unix.Getxattr(h.procPath(), name, buf) })
		if errors.Is(err, unix.ENODATA) {
			continue // removed since it was listed
		}
		if err != nil {
			return nil, fmt.Errorf("read extended attribute %q: %w", name, err)
		}
		if total += len(name) + len(value); total > maxXattrBytes {
			return nil, &UnsupportedError{Path: path, What: fmt.Sprintf("a file with over %d bytes of extended attributes", maxXattrBytes)}
		}
		attrs = append(attrs, xattr{name, value})
	}
	return attrs, nil
}

// setMetadata keeps the only order that works: a change of owner drops setuid
// bits and file capabilities, and an ACL changes the mode.
func (h handle) setMetadata(format uint32, m *metadata) error {
	if err := unix.Fchownat(int(h), "", int(m.UID), int(m.GID), unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("set owner: %w", err)
	}
	if err := h.setXattrs(m.Xattrs); err != nil {
		return err
	}
	if format != unix.S_IFLNK {
		if err := unix.Chmod(h.procPath(), m.Permissions); err != nil {
			return fmt.Errorf("set mode: %w", err)
		}
	}
	if err := unix.UtimesNano(h.procPath(), []unix.Timespec{unix.Timespec(m.Atime), unix.Timespec(m.Mtime)}); err != nil {
		return fmt.Errorf("set times: %w", err)
	}
	return nil
}

func (h handle) setXattrs(attrs []xattr) error {
	present, err := h.xattrNames()
	if err != nil {
		return err
	}
	for _, name := range slices.DeleteFunc(present, belongsToNode) {
		if slices.ContainsFunc(attrs, func(a xattr) bool { return a.Name == name }) {
			continue
		}
		if err := unix.Removexattr(h.procPath(), name); err != nil {
			return fmt.Errorf("remove extended attribute %q: %w", name, err)
		}
	}
	for _, a := range attrs {
		if err := unix.Setxattr(h.procPath(), a.Name, []byte(a.Value), 0); err != nil {
			return fmt.Errorf("set extended attribute %q: %w", a.Name, err)
		}
	}
	return nil
}
