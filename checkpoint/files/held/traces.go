package held

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"time"
)

// spot is a path on the node, which cannot lead outside its root.
type spot struct {
	root *os.Root
	name string
}

func (s spot) parent() spot { return spot{s.root, path.Dir(s.name)} }

// traces remembers what a restore adds to a pod's files and disturbs in them.
type traces struct {
	roots map[string]*os.Root
	// names exist only for CRIU to open. The removal of watchedNames is news to a watcher.
	names, watchedNames []spot
	modified            map[spot]time.Time
}

func newTraces() *traces {
	return &traces{roots: map[string]*os.Root{}, modified: map[spot]time.Time{}}
}

func (t *traces) spot(dir, name string) (spot, error) {
	if t.roots[dir] == nil {
		root, err := os.OpenRoot(dir)
		if err != nil {
			return spot{}, err
		}
		t.roots[dir] = root
	}
	return spot{t.roots[dir], name}, nil
}

// keepTime takes down the modification time of what is about to be disturbed, if it exists.
func (t *traces) keepTime(s spot) {
	if _, kept := t.modified[s]; kept {
		return
	}
	if info, err := s.root.Lstat(s.name); err == nil && info.Mode().Type() != fs.ModeSymlink {
		t.modified[s] = info.ModTime()
	}
}

// erase removes one list of names, and sets back the times.
func (t *traces) erase(names *[]spot) error {
	var errs []error
	for _, s := range *names {
		errs = append(errs, s.root.Remove(s.name))
	}
	*names = nil
	for s, was := range t.modified {
		// Setting a time of the image's would copy the file up.
		if info, err := s.root.Lstat(s.name); err == nil && !info.ModTime().Equal(was) {
			errs = append(errs, s.root.Chtimes(s.name, time.Time{}, was))
		}
	}
	// Containers list a name that they share once each.
	return errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, fs.ErrNotExist) })...)
}

func (t *traces) close() error {
	var errs []error
	for _, root := range t.roots {
		errs = append(errs, root.Close())
	}
	clear(t.roots)
	return errors.Join(errs...)
}
