package nodesetup

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"drover.dev/drover/internal/layout"
)

// ChooseRoot sets layout.Root to where this node has Drover's programs, or can have them.
func ChooseRoot() {
	layout.Root = layout.DefaultRoot
	if !installedIn(layout.DefaultRoot) && rootsOwn(filepath.Dir(layout.SpareRoot)) &&
		(installedIn(layout.SpareRoot) || checkRoot(layout.DefaultRoot) != nil) {
		layout.Root = layout.SpareRoot
	}
}

func installedIn(root string) bool { return firstExisting(filepath.Join(root, layout.Agent)) != "" }

// rootsOwn reports whether a folder exists, and no user but root can have put anything there.
func rootsOwn(dir string) bool {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) != nil || stat.Uid != 0 || stat.Mode&0o022 != 0 {
		return false
	}
	return dir == "/" || rootsOwn(filepath.Dir(dir))
}

// checkRoot lets a read-only image pass that has the programs already.
func checkRoot(root string) error {
	if installedIn(root) {
		return requireMount(root, unix.ST_NOEXEC)
	}
	return requireMount(root, unix.ST_NOEXEC|unix.ST_RDONLY)
}

// requireMount fails if a folder is, or would be made, on a mount with one of those flags: ST_RDONLY and ST_NOEXEC.
func requireMount(dir string, without int64) error {
	var mount unix.Statfs_t
	switch err := unix.Statfs(dir, &mount); {
	case errors.Is(err, fs.ErrNotExist):
		return requireMount(filepath.Dir(dir), without)
	case err != nil:
		return fmt.Errorf("%s: %w", dir, err)
	case mount.Flags&without&unix.ST_RDONLY != 0:
		return errors.New(dir + " is mounted read-only")
	case mount.Flags&without&unix.ST_NOEXEC != 0:
		return errors.New(dir + " is mounted noexec")
	}
	return nil
}

// readRooted returns a file of a release, with the paths that it names in layout.Root.
func readRooted(release fs.FS, name string) (string, error) {
	content, err := fs.ReadFile(release, name)
	return strings.ReplaceAll(string(content), layout.DefaultRoot, layout.Root), err
}

func ownCRIU() string { return filepath.Join(layout.Root, layout.Helper) }

// commandTarget is what commandLink points to.
func commandTarget() string { return "../../.." + filepath.Join(layout.Root, layout.Agent) }
