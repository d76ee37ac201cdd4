// Package checkpoint captures a pod on one machine, and stages what was captured
// on another. State travels as named byte streams; how they travel is not its
// concern.
package checkpoint

import (
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/api/allow"
	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/visitors"
)

// Pod is a pod as its node runs it.
type Pod struct {
	Namespace, Name string
	Sandbox         bundle.Bundle
	// Containers are those that run, or are parked.
	Containers []Container
	// EmptyDirs holds the folder of each emptyDir volume, by volume name.
	EmptyDirs map[string]string
	// Allowed is what the owner accepts. Only an inspection and a capture read it.
	Allowed allow.Words
	// KeepLogs has a capture take the containers' logs along.
	KeepLogs bool
	// Moved means that its processes started in another pod.
	Moved bool
	// KnownCPUs is then how many the machine could have on which they did.
	KnownCPUs int
}

// Container is one container of a Pod.
type Container struct {
	Name   string
	Bundle bundle.Bundle
	// Log is the file to which the runtime writes its output.
	Log string
}

// Cgroup returns the cgroup of a running container.
func (c Container) Cgroup() (freezer.Cgroup, error) { return c.Bundle.Cgroup() }

// Ended reports whether the container is known to be no more.
func (c Container) Ended() bool {
	_, err := c.Cgroup()
	return proc.Gone(err)
}

// Ending also counts a container whose first process is on its way out, which takes long with much memory.
func (c Container) Ending() bool {
	pid, _ := c.Bundle.Pid()
	stat, _ := proc.StatOf(pid)
	return stat.Exiting() || c.Ended()
}

// Pids lists the processes of a running container, but for those of execs.
func (c Container) Pids() ([]int, error) {
	own, _, err := c.processes()
	return own, err
}

// Sessions lists the execs that run in a container.
func (c Container) Sessions() ([]visitors.Session, error) {
	_, sessions, err := c.processes()
	return sessions, err
}

func (c Container) processes() (own []int, sessions []visitors.Session, err error) {
	first, err := c.Bundle.Pid()
	if err != nil {
		return nil, nil, err
	}
	cgroup, err := freezer.OfContainer(first, c.Bundle.ID())
	if err != nil {
		return nil, nil, err
	}
	pids, err := cgroup.Pids()
	own, sessions = visitors.Split(pids, first)
	return own, sessions, err
}

// Descriptors holds those of each container's processes, by its name.
type Descriptors map[string]proc.Tables

// Descriptors reads them.
func (p Pod) Descriptors() (Descriptors, error) {
	all := Descriptors{}
	return all, each(p.Containers, func(c Container) (err error) {
		all[c.Name], err = c.descriptors()
		return err
	})
}

func (c Container) descriptors() (proc.Tables, error) {
	pids, err := c.Pids()
	if err != nil {
		return nil, err
	}
	return proc.TablesOf(pids)
}

// each visits containers in turn, and names the first that fails.
func each(containers []Container, do func(Container) error) error {
	for _, c := range containers {
		if err := do(c); err != nil {
			return fmt.Errorf("container %s: %w", c.Name, err)
		}
	}
	return nil
}

// together is each in parallel.
func together(containers []Container, do func(Container) error) error {
	var group errgroup.Group
	for _, c := range containers {
		group.Go(func() error { return each([]Container{c}, do) })
	}
	return group.Wait()
}

// pidsOf leaves out containers that have ended, which their captures will report.
func pidsOf(containers []Container) (all []int) {
	for _, c := range containers {
		pids, _ := c.Pids()
		all = append(all, pids...)
	}
	return all
}

// execsOf lists the processes that pidsOf leaves out.
func execsOf(containers []Container) (all []int) {
	for _, c := range containers {
		sessions, _ := c.Sessions()
		for _, session := range sessions {
			all = append(all, session.Pids...)
		}
	}
	return all
}

// writersOf lists the processes of execs too, which write to the same files as a container's own.
func writersOf(containers []Container) (all []int) {
	for _, c := range containers {
		if cgroup, err := c.Cgroup(); err == nil {
			pids, _ := cgroup.Pids()
			all = append(all, pids...)
		}
	}
	return all
}

// Trees holds the file trees that belong to a pod, under names that are the same
// for its replacement.
type Trees map[string]files.Tree

// Trees finds each container's root and image volumes, the emptyDirs and /dev/shm.
func (p Pod) Trees() (Trees, error) {
	trees := Trees{}
	for name, dir := range p.EmptyDirs {
		trees["emptyDir "+name] = files.Tree{Root: dir}
	}
	sandbox, err := p.Sandbox.Spec()
	if err != nil {
		return nil, err
	}
	for _, m := range sandbox.Mounts {
		if m.Destination == "/dev/shm" && m.Type == "bind" {
			trees["/dev/shm"] = files.Tree{Root: m.Source}
		}
	}
	return trees, each(p.Containers, trees.add)
}

func (t Trees) add(c Container) (err error) {
	if t["root of "+c.Name], err = files.OverlayTree(c.Bundle.Rootfs()); err != nil {
		return err
	}
	spec, err := c.Bundle.Spec()
	if err != nil {
		return err
	}
	for _, m := range spec.Mounts {
		// containerd makes these for the VOLUMEs of an image.
		if strings.Contains(m.Source, "/containers/"+c.Bundle.ID()+"/volumes/") {
			t[m.Destination+" of "+c.Name] = files.Tree{Root: m.Source}
		}
	}
	return nil
}
