package preflight

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/mountinfo"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// inspectOpenFiles makes the survey that the pause will make.
func (f *Findings) inspectOpenFiles(pod checkpoint.Pod) error {
	trees, err := pod.Trees()
	if _, notOverlay := errors.AsType[*files.NotOverlayError](err); notOverlay || proc.Gone(err) {
		return nil // The other inspections name these.
	} else if err != nil {
		return err
	}
	open := checkpoint.NewOpenFiles(pod, trees, "")
	if err := open.Survey(); proc.Gone(err) {
		return nil
	} else if err != nil {
		return err
	}
	holders := map[files.FileID]string{}
	for _, c := range pod.Containers {
		survey := open.Surveys[c.Name]
		f.FileBytes += survey.UnlinkedBytes
		for _, problem := range survey.Problems {
			f.Add(problem.Class, "%s", problem.Message)
		}
		for id, ghost := range survey.Ghosts {
			if other, shared := holders[id]; shared {
				f.Add(ghost.Class, "containers %s and %s share the removed file %q, and would get a copy each", other, c.Name, ghost.Name)
			}
			holders[id] = c.Name
		}
	}
	return nil
}

func (c *container) hasMount(id uint64) bool {
	return slices.ContainsFunc(c.mounts, func(m *mountinfo.Info) bool { return uint64(m.ID) == id })
}

// inspectMounts finds mounts that the replacement's spec would not provide: a
// hook's or the program's, also on top of one that it lists. CRIU makes again those that show a part of the container's own root.
func (c *container) inspectMounts() {
	expected := slices.Concat([]string{"/", "/dev/console"}, c.spec.Linux.MaskedPaths, c.spec.Linux.ReadonlyPaths)
	for _, m := range c.spec.Mounts {
		expected = append(expected, c.resolve(m.Destination))
	}
	root := c.mounts[max(0, slices.IndexFunc(c.mounts, func(m *mountinfo.Info) bool { return m.Mountpoint == "/" }))]
	for _, m := range c.mounts {
		ofRoot := m.Major == root.Major && m.Minor == root.Minor && m.Mountpoint != "/" && !strings.HasSuffix(m.Root, "//deleted")
		if i := slices.Index(expected, m.Mountpoint); i >= 0 {
			expected = slices.Delete(expected, i, i+1)
		} else if !ofRoot && !strings.HasPrefix(m.FSType, "cgroup") {
			c.Add(errclass.UnsupportedFile, "container %s has a mount at %s that its spec does not list", c.name, m.Mountpoint)
		}
	}
}

// resolve follows the symbolic links of a path inside the container, as runc did.
func (c *container) resolve(inside string) string {
	root := fmt.Sprintf("/proc/%d/root", c.initPid)
	resolved, err := securejoin.SecureJoin(root, inside)
	if err != nil {
		return inside
	}
	return strings.TrimPrefix(resolved, root)
}
