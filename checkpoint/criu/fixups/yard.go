package fixups

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/moby/sys/mountinfo"
)

// Yard is where CRIU finds the node's cgroup hierarchies. Without one it mounts
// them anew, with no options, which the kernel takes as turning cgroup2's
// nsdelegate and memory_recursiveprot off for the whole node.
const Yard = "/var/lib/drover/cgroup-yard"

// LayYard links each mounted hierarchy into dir, under the name that CRIU looks for.
func LayYard(dir string) error {
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys/fs/cgroup"))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return err
	}
	var errs []error
	for name, mountPoint := range yardLinks(string(memberships), mounts) {
		// A restored child follows the link from inside the container's root, starting at a
		// descriptor of dir. Only a relative one leads to the node's hierarchy from there.
		target, err := filepath.Rel(dir, mountPoint)
		if err != nil {
			return err
		}
		errs = append(errs, renameio.Symlink(target, filepath.Join(dir, name)))
	}
	return errors.Join(errs...)
}

func yardLinks(memberships string, mounts []*mountinfo.Info) map[string]string {
	links := map[string]string{}
	for line := range strings.Lines(memberships) {
		controllers := strings.Split(line, ":")[1]
		first, _, _ := strings.Cut(controllers, ",")
		for _, m := range mounts {
			switch {
			case controllers == "" && m.FSType == "cgroup2":
				links["unified"] = m.Mountpoint
			case m.FSType == "cgroup" && slices.Contains(strings.Split(m.VFSOptions, ","), first):
				links[strings.ReplaceAll(controllers, "name=", "")] = m.Mountpoint
			}
		}
	}
	return links
}
