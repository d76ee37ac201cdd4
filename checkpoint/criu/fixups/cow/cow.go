// Package cow lets restored processes share the pages that they shared copy-on-write.
//
// The pager can give a process only a page of its own. A page is shared only if the
// parent has it when it forks, so CRIU restores these pages itself, inside the pause:
// each process reads them, and a child keeps those that equal what it inherited.
package cow

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// Sharing is the processes of a container that get pages early.
type Sharing struct {
	processes []*process
	pages     *os.File
}

// Prepare copies the shared pages from staged into the images, so that the pager
// need not serve them. It returns nil if there are none.
func Prepare(dir image.Dir, staged *memory.Image) (*Sharing, error) {
	if !anyShared(staged.Processes) {
		return nil, nil
	}
	processes, err := readTree(dir, staged)
	if err != nil {
		return nil, err
	}
	for _, p := range slices.Backward(processes) {
		if len(p.children) > 0 {
			p.share()
		}
	}
	processes = slices.DeleteFunc(processes, func(p *process) bool { return len(p.early) == 0 })
	if len(processes) == 0 {
		return nil, nil
	}

	var bounds []uint64
	for _, p := range processes {
		for _, m := range p.sharedMappings() {
			bounds = append(bounds, m.GetStart(), m.GetEnd())
		}
	}
	slices.Sort(bounds)
	bounds = slices.Compact(bounds)
	for _, p := range processes {
		p.cutMappings(bounds)
		if err := p.write(dir); err != nil {
			return nil, err
		}
	}
	s := &Sharing{processes, staged.Pages}
	parent, err := dir.PlaceOnDisk("parent")
	if err != nil {
		return nil, err
	}
	return s, s.writeParentImages(image.Dir(parent))
}

// readTree returns parents before their children. It links those that run the same
// program, as CRIU does.
func readTree(dir image.Dir, staged *memory.Image) ([]*process, error) {
	entries, err := dir.Processes()
	if err != nil {
		return nil, err
	}
	var processes []*process
	byPid := map[uint32]*process{}
	for _, entry := range entries {
		pid := int32(entry.GetPid())
		if len(staged.Processes[pid]) == 0 {
			continue // A zombie.
		}
		p, err := readProcess(dir, pid, staged.Processes[pid])
		if err != nil {
			return nil, err
		}
		if parent := byPid[entry.GetPpid()]; parent != nil && parent.space.GetExeFileId() == p.space.GetExeFileId() {
			parent.children = append(parent.children, &p.member)
		}
		processes, byPid[entry.GetPid()] = append(processes, p), p
	}
	for _, entry := range entries {
		if p := byPid[entry.GetPid()]; p != nil && len(p.children) > 1 {
			if err := p.findLendable(dir, entry); err != nil {
				return nil, err
			}
		}
	}
	return processes, nil
}

// writeParentImages writes the early pages as if an earlier dump had them. Such images
// may hold more than a process asks for, so processes that agree use the same ones.
func (s *Sharing) writeParentImages(dir image.Dir) error {
	type group struct {
		pages memory.Extents
		pids  []int32
	}
	var groups []*group
	for _, p := range s.processes {
		joined := slices.ContainsFunc(groups, func(g *group) bool {
			both, agree := union(g.pages, p.early)
			if agree {
				g.pages, g.pids = both, append(g.pids, p.pid)
			}
			return agree
		})
		if !joined {
			groups = append(groups, &group{p.early, []int32{p.pid}})
		}
	}
	if err := os.Mkdir(string(dir), 0o700); err != nil {
		return err
	}
	for i, g := range groups {
		pagemap, first := image.Pagemap{PagesID: uint32(i + 1)}, dir.File("pagemap-%d", g.pids[0])
		var err error
		if pagemap.Runs, err = providePages(dir.File("pages-%d", pagemap.PagesID), s.pages, g.pages); err == nil {
			err = pagemap.Write(first)
		}
		for _, pid := range g.pids[1:] {
			err = errors.Join(err, os.Link(first, dir.File("pagemap-%d", pid)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Settle gives the restored processes, which are frozen in cgroup, their own pages
// at the addresses that they lent. Until then they must not run.
func (s *Sharing) Settle(cgroup freezer.Cgroup) error {
	if !slices.ContainsFunc(s.processes, func(p *process) bool { return len(p.owed) > 0 }) {
		return nil
	}
	pids, err := cgroup.PidsByInnerPid()
	if err != nil {
		return err
	}
	buffer := make([]byte, 64*pageSize)
	for _, p := range s.processes {
		if err := p.owed.CopyInto(pids[int(p.pid)], s.pages, buffer); err != nil {
			return fmt.Errorf("give process %d its own pages: %w", p.pid, err)
		}
	}
	return nil
}
