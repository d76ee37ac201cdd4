package preflight

import (
	"errors"
	"slices"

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

// inspectMounts finds mounts that the replacement would not get, also on top of one that its spec lists.
func (c *container) inspectMounts(of checkpoint.Container) error {
	mounts, err := of.Bundle.HookMounts()
	for _, m := range mounts {
		if m.Source == "" {
			c.Add(errclass.UnsupportedFile, "container %s has a mount at %s that its spec does not list", c.name, m.Path)
		} else if c.stock {
			c.Add(errclass.NeedsDroverRuntime, "container %s has the node's %s at %s, which its spec does not list", c.name, m.Source, m.Path)
		}
	}
	return err
}
