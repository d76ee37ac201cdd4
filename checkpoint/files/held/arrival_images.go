package held

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"

	"drover.dev/drover/checkpoint/criu/fixups"
)

// placing implements fixups.Places.
type placing struct {
	*arriving
	watches map[fixups.Inode]watch
}

func (c *arriving) rewriteImages() (err error) {
	c.keepScratchTimes()
	places := placing{c, map[fixups.Inode]watch{}}
	for _, w := range c.notes.Watches {
		places.watches[w.ID] = w
	}
	if c.hasQueues, err = fixups.Repoint(c.dir.Images(), places); err != nil || !c.notes.StaleMounts {
		return err
	}
	return fixups.KeepExternalMounts(c.dir.Images())
}

func (c placing) PlaceFile(file fixups.OpenFile) (string, error) {
	switch name, m := file.Name, c.layout.at(file.Name); {
	case file.External:
		return c.external[name], nil
	case c.moved[name] != "":
		return c.moved[name], nil
	case name == m.point && m.origin != fromCRIU && m.origin != fromTree:
		return name, nil
	case file.Ghost && file.Folder:
		// CRIU would take a folder that has the name now, and then remove it.
		return c.nameRemovedFolder(name)
	case file.Ghost:
		c.keepTimeOf(path.Dir(name))
		c.keepTimeOf(m.point)
	case m.origin == fromVolume:
		return c.placeInVolume(m, name, &c.names)
	case m.origin == fromElsewhere:
		return name, nil // Other pods can write to it.
	}
	return "", nil
}

func (c placing) PlaceWatch(id fixups.Inode) (place string, err error) {
	defer func() { c.watched[id] = place }()
	w, known := c.watches[id]
	place = cmp.Or(w.Path, c.places[id])
	switch m := c.layout.at(w.Path); {
	case !known:
		return "", fmt.Errorf("the source has no note on the watch of inode %d", id.Inode)
	case m.origin == fromVolume:
		return c.placeInVolume(m, w.Path, &c.watchedNames)
	case place == "" && w.IsRemovedFolder:
		return c.standInFolder("/", &c.watchedNames)
	}
	return place, nil
}

func (c placing) NoteSocket(name string) {
	rootfs := c.layout[0].source
	if resolved, err := securejoin.SecureJoin(rootfs, name); err == nil {
		name = path.Join("/", strings.TrimPrefix(resolved, rootfs))
		c.keepTimeOf(name)
		c.keepTimeOf(path.Dir(name))
	}
}

func (c *arriving) keepTimeOf(inside string) {
	if s, err := c.inTree(inside); err == nil {
		c.keepTime(s)
	}
}
