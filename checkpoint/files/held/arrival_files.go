package held

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/files"
)

// inTree finds a path of the container in the tree that carries it.
func (c *arriving) inTree(inside string) (spot, error) {
	m := c.layout.at(inside)
	if m.origin != fromTree {
		return spot{}, fmt.Errorf("%q is not among the files that move", inside)
	}
	return c.spot(m.treeRoot, path.Join(c.notes.SubPaths[m.point], m.relative(inside)))
}

// bindSubPaths makes each subPath mount of an emptyDir show what has arrived. The
// kubelet found the volume empty, so it made a folder there and bound that.
func (c *arriving) bindSubPaths() error {
	for _, m := range c.layout {
		if _, noted := c.notes.SubPaths[m.point]; noted && m.isSubPath && m.origin == fromTree {
			if err := c.bindSubPath(m); err != nil {
				return fmt.Errorf("bind the subPath at %s: %w", m.point, err)
			}
		}
	}
	return nil
}

func (c *arriving) bindSubPath(m mount) error {
	s, err := c.spot(m.treeRoot, c.notes.SubPaths[m.point])
	if err != nil {
		return err
	}
	pinned, err := s.root.OpenFile(s.name, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer func() { _ = pinned.Close() }()
	info, err := pinned.Stat()
	switch {
	case err != nil:
		return err
	case info.Mode().Type() == fs.ModeSymlink:
		return fmt.Errorf("%q is a symbolic link", s.name)
	case sameFile(procPath(pinned), m.source):
		return nil
	}
	if err := unix.Unmount(m.source, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
		return err
	}
	if !info.IsDir() {
		if err := errors.Join(os.Remove(m.source), os.WriteFile(m.source, nil, 0o640)); err != nil {
			return err
		}
	}
	return unix.Mount(procPath(pinned), m.source, "", unix.MS_BIND, "")
}

func (c *arriving) placeNameless() error {
	for _, n := range c.notes.Nameless {
		var place string
		var err error
		if n.IsDir {
			place, err = c.nameRemovedFolder(n.Was)
		} else {
			place, err = c.nameUnlinked(n)
		}
		if err != nil {
			return fmt.Errorf("name %q: %w", n.Was, err)
		}
		c.external[n.key()], c.places[n.ID] = place, place
	}
	return nil
}

// nameRemovedFolder makes a folder under the name that it once had, which /proc will show again, or else a stand-in.
func (c *arriving) nameRemovedFolder(was string) (string, error) {
	if c.makeFolder(was) == nil {
		return was, nil
	}
	return c.standInFolder(was, &c.names)
}

// makeFolder also makes the parents that are missing, and fails if the name is taken.
func (c *arriving) makeFolder(inside string) error {
	s, err := c.inTree(inside)
	if err != nil {
		return err
	}
	if _, err := s.root.Lstat(s.parent().name); errors.Is(err, fs.ErrNotExist) && inside != path.Dir(inside) {
		if err := c.makeFolder(path.Dir(inside)); err != nil {
			return err
		}
	}
	c.keepTime(s.parent())
	if err := s.root.Mkdir(s.name, 0o755); err != nil {
		return err
	}
	c.names = slices.Insert(c.names, 0, s) // It is removed before its parent.
	return nil
}

// nameUnlinked links a file that came in the root of its tree to the name that it
// once had, which /proc will show again, or else to a free one in the same mount.
func (c *arriving) nameUnlinked(n nameless) (string, error) {
	m := c.layout.at(n.Was)
	if m.origin != fromTree {
		return "", errors.New("it is not among the files that move")
	}
	arrived, err := c.spot(m.treeRoot, files.UnlinkedName(n.Content))
	if err != nil {
		return "", err
	}
	c.keepTime(arrived.parent())
	c.names = append(c.names, arrived)
	for _, inside := range []string{n.Was, path.Join(m.point, ".drover-"+rand.Text())} {
		var s spot
		if s, err = c.inTree(inside); err != nil {
			return "", err
		}
		c.keepTime(s.parent())
		if err = s.root.Link(arrived.name, s.name); err == nil {
			c.names = append(c.names, s)
			return inside, nil
		}
	}
	return "", err
}

// placeProvided lets a process keep the content that it opened, as it does when
// the kubelet updates a volume. That is the target's own file if it is the same.
func (c *arriving) placeProvided() error {
	for _, p := range c.notes.Provided {
		m := c.layout.at(p.Path)
		if m.origin != fromVolume {
			return fmt.Errorf("%q is not in a volume of the kubelet's", p.Path)
		}
		place := counterpart(m, p.Path)
		err := withProvided(m, place, func(root *os.Root, name string) error {
			content, err := root.ReadFile(name)
			if err == nil && !bytes.Equal(content, p.Content) {
				return fs.ErrNotExist
			}
			return err
		})
		if err != nil {
			if place, err = c.standInFile(p); err != nil {
				return fmt.Errorf("make a stand-in for %q: %w", p.Path, err)
			}
		}
		c.moved[p.Path], c.places[p.ID] = place, place
	}
	return nil
}

// standIn picks a free name for something that the target lacks: in the kubelet's
// volume that it came from, which keeps a Secret off the disk, or else in the root.
func (c *arriving) standIn(of string, list *[]spot) (spot, string, error) {
	m := c.layout.at(of)
	if m.origin != fromVolume || m.isSubPath {
		m = c.layout[0]
	}
	s, err := c.spot(m.source, "..drover-"+rand.Text())
	if err != nil {
		return s, "", err
	}
	c.keepTime(s.parent())
	*list = append(*list, s)
	return s, path.Join(m.point, s.name), nil
}

func (c *arriving) standInFolder(of string, list *[]spot) (string, error) {
	s, inside, err := c.standIn(of, list)
	if err != nil {
		return "", err
	}
	return inside, s.root.Mkdir(s.name, 0o755)
}

func (c *arriving) standInFile(p provided) (string, error) {
	s, inside, err := c.standIn(p.Path, &c.names)
	if err != nil {
		return "", err
	}
	return inside, errors.Join(s.root.WriteFile(s.name, p.Content, 0o600), s.root.Chown(s.name, p.UID, p.GID), s.root.Chmod(s.name, p.Mode.Perm()))
}

// placeInVolume finds the target's counterpart of a path in a kubelet's volume. If
// there is none, a folder that is about to be removed stands in.
func (c *arriving) placeInVolume(m mount, inside string, list *[]spot) (string, error) {
	place := counterpart(m, inside)
	if withProvided(m, place, func(root *os.Root, name string) error { _, err := root.Lstat(name); return err }) == nil {
		return place, nil
	}
	return c.standInFolder(inside, list)
}
