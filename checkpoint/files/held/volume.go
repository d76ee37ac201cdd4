package held

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"time"

	"golang.org/x/sys/unix"
)

// timestampedFolder matches the folder behind a kubelet's volume, at the start of
// a relative path. It has another name in every pod, and after every update.
var timestampedFolder = regexp.MustCompile(`^\.\.\d{4}(_\d\d){5}\.\d+(/|$)`)

// counterpart returns the path that one of another pod's has in this pod's volume.
func counterpart(m mount, inside string) string {
	relative := m.relative(inside)
	old := timestampedFolder.FindString(relative)
	if old == "" || m.isSubPath {
		return inside
	}
	current, err := os.Readlink(filepath.Join(m.source, dataLink))
	if err != nil {
		return inside
	}
	return path.Join(m.point, current, relative[len(old):])
}

// withProvided calls use with a path of a mount that the node provides, as a name in a root.
func withProvided(m mount, inside string, use func(root *os.Root, name string) error) error {
	dir, name := m.source, m.relative(inside)
	if name == "." {
		dir, name = filepath.Split(m.source)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return use(root, name)
}

// eachProvided visits the regular files at or beneath a path that the node provides.
func eachProvided(m mount, inside string, visit func(root *os.Root, top, name string) error) error {
	if inside == m.point && m.origin == fromVolume && !m.isSubPath {
		inside = path.Join(inside, dataLink)
	}
	return withProvided(m, inside, func(root *os.Root, top string) error {
		return fs.WalkDir(root.FS(), top, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			return visit(root, top, name)
		})
	})
}

// digest sums up the names and content at or beneath a path. It is zero if the
// kubelet has just replaced them, which then counts as a difference.
func digest(m mount, inside string) (sum [sha256.Size]byte) {
	hash := sha256.New()
	err := eachProvided(m, inside, func(root *os.Root, top, name string) error {
		file, err := root.Open(name)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		size, err := io.Copy(hash, file)
		_, _ = fmt.Fprintf(hash, "%q %d", name[len(top):], size)
		return err
	})
	if err == nil {
		hash.Sum(sum[:0])
	}
	return sum
}

// announce tells the watchers of a path that it has other content than they saw
// in the old pod, with events like those of an update.
func announce(m mount, inside string) error {
	if inside == m.point && m.origin == fromVolume && !m.isSubPath {
		return renewDataLink(m.source)
	}
	err := eachProvided(m, inside, func(root *os.Root, _, name string) error {
		file, err := root.OpenFile(name, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }() // IN_CLOSE_WRITE
		info, err := file.Stat()
		if err != nil {
			return err
		}
		// IN_MODIFY, then IN_ATTRIB.
		return errors.Join(root.Chtimes(name, time.Time{}, info.ModTime()), file.Chmod(info.Mode()))
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The kubelet is updating it, which is announcement enough.
	}
	return err
}

// renewDataLink moves a copy of a volume's link into its place, as the kubelet
// ends an update.
func renewDataLink(volume string) error {
	link, spare := filepath.Join(volume, dataLink), filepath.Join(volume, "..drover-"+rand.Text())
	put, err := os.Readlink(link)
	if err != nil {
		return err
	}
	if err := os.Symlink(put, spare); err != nil {
		return err
	}
	defer func() { _ = os.Remove(spare) }()
	// An exchange shows whether the kubelet came in between. Its link then goes back.
	for expected := put; ; {
		if err := unix.Renameat2(unix.AT_FDCWD, spare, unix.AT_FDCWD, link, unix.RENAME_EXCHANGE); err != nil {
			return fmt.Errorf("renew %s: %w", link, err)
		}
		taken, err := os.Readlink(spare)
		if err != nil || taken == expected {
			return err
		}
		expected, put = put, taken
	}
}
