package nodesetup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/google/renameio/v2"

	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
)

// put gives a file its content in one step, and reports whether it had another. A file that exists keeps its
// mode, and a symbolic link stays one.
func put(path string, content []byte, mode fs.FileMode) (changed bool, err error) {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return false, nil
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return false, err
	}
	return true, renameio.WriteFile(path, content, mode, renameio.WithTempDir(filepath.Dir(path)))
}

// apply writes or removes files, and returns those that put back what it changed, also after an error.
func apply(files containerdconf.Files) (undo containerdconf.Files, err error) {
	undo = containerdconf.Files{}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		old, err := layout.Read(path)
		if err != nil {
			return undo, err
		}
		if old == files[path] {
			continue
		}
		if files[path] == "" {
			err = os.Remove(path)
		} else {
			_, err = put(path, []byte(files[path]), 0o644)
		}
		if err != nil {
			return undo, err
		}
		undo[path] = old
	}
	return undo, nil
}

// link makes a symbolic link, in place of whatever is there.
func link(target, path string) error {
	if old, _ := os.Readlink(path); old == target {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return renameio.Symlink(target, path)
}

// unlink removes path if it is a link to target.
func unlink(target, path string) error {
	if old, _ := os.Readlink(path); old != target {
		return nil
	}
	return os.Remove(path)
}

// linkIfWritable is link, for what a system with a read-only root can do without.
func linkIfWritable(target, path string) error {
	if err := link(target, path); !errors.Is(err, syscall.EROFS) {
		return err
	}
	return nil
}

// requireOwnRoot keeps the tarball and the installer from overwriting the Debian package.
func requireOwnRoot(release fs.FS) error {
	_, packagedHere := os.Stat(filepath.Join(layout.Root, layout.Packaged))
	if _, packaged := fs.Stat(release, layout.Packaged); packagedHere == nil && packaged != nil {
		return fmt.Errorf("%s belongs to the Debian package drover-node: upgrade or remove that, or keep the installer "+
			"off this node with the label drover.dev/installer=off", layout.Root)
	}
	return nil
}

// copyRelease makes layout.Root hold the release. Programs that run are undisturbed.
func copyRelease(release fs.FS) error {
	return eachFile(release, func(name string, content []byte, mode fs.FileMode) error {
		if _, err := put(filepath.Join(layout.Root, name), content, mode); err != nil {
			return fmt.Errorf("copy the release to %s: %w", layout.Root, err)
		}
		return nil
	})
}

// eachFile comes to the programs last, since they use the rest.
func eachFile(release fs.FS, visit func(name string, content []byte, mode fs.FileMode) error) error {
	for _, top := range []string{"criu", "share", "bin"} {
		err := fs.WalkDir(release, top, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			info, statErr := entry.Info()
			content, err := fs.ReadFile(release, name)
			if err := errors.Join(statErr, err); err != nil {
				return err
			}
			return visit(name, content, info.Mode().Perm())
		})
		if err != nil {
			return err
		}
	}
	return nil
}
