package cow

import (
	"cmp"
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

func addresses(start, end uint64) memory.Extent {
	return memory.Extent{Address: start, Length: end - start, Offset: start}
}

func readProcess(dir image.Dir, pid int32, staged extents) (*process, error) {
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
	var lazy extents
	for _, run := range p.pagemap.Runs {
		if run.Where == image.Lazy {
			lazy.add(addresses(run.Start, run.End))
		}
	}
	p.pages, _ = staged.split(lazy)
	return p, nil
}

// findLendable leaves out each thread's rseq area, which the kernel writes to during
// the restore.
func (p *process) findLendable(dir image.Dir, entry *pstree.PstreeEntry) error {
	var writable extents
	for _, m := range p.space.GetVmas() {
		if m.GetProt()&unix.PROT_WRITE != 0 {
			writable.add(addresses(m.GetStart(), m.GetEnd()))
		}
	}
	var reserved extents
	for _, tid := range entry.GetThreads() {
		threads, err := image.Entries[core.CoreEntry](dir.File("core-%d", tid))
		if err != nil {
			return err
		}
		for _, thread := range threads {
			area := thread.GetThreadCore().GetRseqEntry()
			first, last := area.GetRseqAbiPointer(), area.GetRseqAbiPointer()+uint64(area.GetRseqAbiSize())
			reserved, _ = reserved.union(extents{addresses(first&^(pageSize-1), last&^(pageSize-1)+pageSize)})
		}
	}
	_, p.lendable = writable.split(reserved)
	return nil
}

// sharedMappings are those with early pages, but for the stack, which must stay whole.
func (p *process) sharedMappings() []*vma.VmaEntry {
	return slices.DeleteFunc(slices.Clone(p.space.GetVmas()), func(m *vma.VmaEntry) bool { return !p.isShared(m) })
}

func (p *process) isShared(m *vma.VmaEntry) bool {
	return m.GetStatus()&image.MappingPrivateAnonymous != 0 && m.GetFlags()&unix.MAP_GROWSDOWN == 0 && p.early.overlaps(m.GetStart(), m.GetEnd())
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
			if e, early := p.early.at(address, run.End); early {
				next.End, next.Where = e.End(), image.InParent
			} else if i, _ := slices.BinarySearchFunc(p.early, address, byAddress); i < len(p.early) {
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

func byAddress(e memory.Extent, address uint64) int { return cmp.Compare(e.Address, address) }
