package cow

import (
	"fmt"
	"os"
	"slices"

	core "github.com/checkpoint-restore/go-criu/v7/crit/images/criu-core"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/pstree"
	"github.com/checkpoint-restore/go-criu/v7/crit/images/vma"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory"
)

var pageSize = uint64(os.Getpagesize())

// process is a member with its images.
type process struct {
	member
	header  image.Header
	space   *mm.MmEntry
	pagemap *image.Pagemap
}

func readProcess(dir image.Dir, pid int32, staged memory.Extents) (*process, error) {
	header, spaces, err := image.Read[mm.MmEntry](dir.File("mm-%d", pid))
	if err != nil {
		return nil, err
	} else if len(spaces) != 1 {
		return nil, fmt.Errorf("process %d has %d address spaces", pid, len(spaces))
	}
	p := &process{member: member{pid: pid}, header: header, space: spaces[0]}
	if p.pagemap, err = image.ReadPagemap(dir.File("pagemap-%d", pid)); err != nil {
		return nil, err
	}
	var lazy memory.Extents
	for _, run := range p.pagemap.Runs {
		if run.Where == image.Lazy {
			lazy.Add(memory.Addresses(run.Start, run.End))
		}
	}
	p.pages, _ = staged.Split(lazy)
	return p, nil
}

// findLendable leaves out each thread's rseq area, which the kernel writes to during
// the restore.
func (p *process) findLendable(dir image.Dir, entry *pstree.PstreeEntry) error {
	var writable memory.Extents
	for _, m := range p.space.GetVmas() {
		if m.GetProt()&unix.PROT_WRITE != 0 {
			writable.Add(memory.Addresses(m.GetStart(), m.GetEnd()))
		}
	}
	var reserved memory.Extents
	for _, tid := range entry.GetThreads() {
		threads, err := image.Entries[core.CoreEntry](dir.File("core-%d", tid))
		if err != nil {
			return err
		}
		for _, thread := range threads {
			area := thread.GetThreadCore().GetRseqEntry()
			first, last := area.GetRseqAbiPointer(), area.GetRseqAbiPointer()+uint64(area.GetRseqAbiSize())
			reserved, _ = union(reserved, memory.Extents{memory.Addresses(first&^(pageSize-1), last&^(pageSize-1)+pageSize)})
		}
	}
	_, p.lendable = writable.Split(reserved)
	return nil
}

// sharedMappings are those with early pages, but for the stack, which must stay whole.
func (p *process) sharedMappings() []*vma.VmaEntry {
	return slices.DeleteFunc(slices.Clone(p.space.GetVmas()), func(m *vma.VmaEntry) bool { return !p.isShared(m) })
}

func (p *process) isShared(m *vma.VmaEntry) bool {
	return m.GetStatus()&image.MappingPrivateAnonymous != 0 && m.GetFlags()&unix.MAP_GROWSDOWN == 0 && p.early.Overlaps(memory.Addresses(m.GetStart(), m.GetEnd()))
}

// cutMappings divides the shared mappings at those of the sorted bounds that lie
// inside them. CRIU lets a child inherit only a mapping that has the same bounds in
// its parent, and a heap that has grown since the fork has not. The kernel joins the
// parts again.
func (p *process) cutMappings(bounds []uint64) {
	var parts []*vma.VmaEntry
	for _, m := range p.space.GetVmas() {
		if p.isShared(m) {
			i, _ := slices.BinarySearch(bounds, m.GetStart()+1)
			for ; i < len(bounds) && bounds[i] < m.GetEnd(); i++ {
				part := proto.CloneOf(m)
				part.End, m.Start = new(bounds[i]), new(bounds[i])
				parts = append(parts, part)
			}
		}
		parts = append(parts, m)
	}
	p.space.Vmas = parts
}

// write rewrites the images, so that CRIU reads the early pages from its parent images.
func (p *process) write(dir image.Dir) error {
	var runs []image.Run
	for _, run := range p.pagemap.Runs {
		for address := run.Start; address < run.End; {
			next := image.Run{Start: address, End: run.End, Where: run.Where}
			if e, early := p.early.At(address, run.End); early {
				next.End, next.Where = e.End(), image.InParent
			} else if i := p.early.FirstAfter(address); i < len(p.early) {
				next.End = min(run.End, p.early[i].Address)
			}
			runs, address = append(runs, next), next.End
		}
	}
	p.pagemap.Runs = runs
	if err := p.pagemap.Write(dir.File("pagemap-%d", p.pid)); err != nil {
		return err
	}
	return image.Write(dir.File("mm-%d", p.pid), p.header, []*mm.MmEntry{p.space})
}
