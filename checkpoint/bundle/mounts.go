package bundle

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/mountinfo"

	"drover.dev/drover/checkpoint/proc"
)

// HookMount is a mount in a running container that its spec does not list: a runtime hook's, or the program's own.
type HookMount struct {
	Path string
	// Source is the node's file or folder that it shows read-only. It is empty for any other mount.
	Source string
}

// HookMounts leaves out those that show a part of the container's own root, which CRIU makes again.
func (b Bundle) HookMounts() (found []HookMount, err error) {
	spec, err := b.Spec()
	if err != nil {
		return nil, err
	}
	pid, err := b.Pid()
	if err != nil {
		return nil, err
	}
	mounts, err := proc.Mounts(pid)
	if err != nil || len(mounts) == 0 {
		return nil, err
	}
	rootDir := fmt.Sprintf("/proc/%d/root", pid)
	expected := slices.Concat([]string{"/", "/dev/console"}, spec.Linux.MaskedPaths, spec.Linux.ReadonlyPaths)
	for _, m := range spec.Mounts {
		expected = append(expected, resolve(rootDir, m.Destination))
	}
	root := mounts[max(0, slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == "/" }))]
	for _, m := range mounts {
		ofRoot := sameDevice(m, root) && m.Mountpoint != "/" && !strings.HasSuffix(m.Root, "//deleted")
		if i := slices.Index(expected, m.Mountpoint); i >= 0 {
			expected = slices.Delete(expected, i, i+1)
		} else if !ofRoot && !strings.HasPrefix(m.FSType, "cgroup") {
			found = append(found, HookMount{m.Mountpoint, sourceOnNode(m, rootDir)})
		}
	}
	return found, nil
}

func sameDevice(a, b *mountinfo.Info) bool { return a.Major == b.Major && a.Minor == b.Minor }

// resolve follows the symbolic links of a path inside the container, as runc did.
func resolve(root, inside string) string {
	resolved, err := securejoin.SecureJoin(root, inside)
	if err != nil {
		return inside
	}
	return strings.TrimPrefix(resolved, root)
}

func sourceOnNode(m *mountinfo.Info, root string) string {
	shown, err := os.Stat(root + m.Mountpoint)
	if err != nil || !slices.Contains(strings.Split(m.Options, ","), "ro") {
		return ""
	}
	onNode, _ := mountinfo.GetMounts(func(other *mountinfo.Info) (skip, stop bool) { return !sameDevice(other, m), false })
	for _, other := range onNode {
		below, _ := filepath.Rel(other.Root, m.Root)
		path := filepath.Join(other.Mountpoint, below)
		if there, err := os.Stat(path); filepath.IsLocal(below) && err == nil && os.SameFile(shown, there) {
			return path
		}
	}
	return ""
}
