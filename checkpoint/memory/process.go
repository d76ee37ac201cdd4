package memory

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/bits"
	"os"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc"
)

// region is a mapping whose pages CRIU leaves out of a lazy dump.
type region struct {
	start, end uint64
	readable   bool
	// followed means that the write-protection of its pages can be believed.
	followed bool
}

// process reads the memory of one live process.
type process struct {
	identity
	innerPid     int32  // as seen inside the container
	anonymous    uint64 // resident bytes
	regions      []region
	pagemap, mem *os.File
	lineage      lineage
	// alone means that no other process is of its lineage, so it shares no page.
	alone bool
}

func openProcess(pid int) (*process, error) {
	status, err := proc.StatusOf(pid)
	if err != nil {
		return nil, err
	}
	stat, err := proc.StatOf(pid)
	if err != nil {
		return nil, err
	}
	regions, err := regionsOf(pid)
	if err != nil {
		return nil, err
	}
	p := &process{identity: identity{pid, stat.Starttime}, anonymous: status.Bytes("RssAnon"), regions: regions, innerPid: int32(status.InnerID()), lineage: lineage(stat.StartStack)}
	if p.pagemap, err = os.Open(fmt.Sprintf("/proc/%d/pagemap", pid)); err != nil {
		return nil, err
	}
	if p.mem, err = os.Open(fmt.Sprintf("/proc/%d/mem", pid)); err != nil {
		return nil, errors.Join(err, p.pagemap.Close())
	}
	return p, nil
}

func regionsOf(pid int) (regions []region, err error) {
	maps, err := proc.Mappings(pid)
	for _, m := range maps {
		if privateAnonymous(m) {
			regions = append(regions, region{start: uint64(m.StartAddr), end: uint64(m.EndAddr), readable: m.Perms.Read})
		}
	}
	return regions, err
}

func (p *process) close() {
	_ = p.pagemap.Close()
	_ = p.mem.Close()
}

func privateAnonymous(m *procfs.ProcMap) bool {
	name := m.Pathname
	return m.Perms.Private && m.Inode == 0 &&
		(name == "" || name == "[heap]" || name == "[stack]" || strings.HasPrefix(name, "[anon:"))
}

// vanished reports whether err comes from a process or mapping that has gone.
func vanished(err error) bool {
	for _, cause := range []error{fs.ErrNotExist, unix.ESRCH, unix.EFAULT, unix.EIO, io.EOF, io.ErrUnexpectedEOF} {
		if errors.Is(err, cause) {
			return true
		}
	}
	return false
}

// pageSet holds one bit for each page of a block.
type pageSet uint64

// runs yields the first page and the length of each run of pages in the set.
func (s pageSet) runs(yield func(first, count uint64) bool) {
	for s != 0 {
		first := bits.TrailingZeros64(uint64(s))
		count := bits.TrailingZeros64(^(uint64(s) >> first))
		if !yield(uint64(first), uint64(count)) {
			return
		}
		s &^= (1<<count - 1) << first
	}
}

// residency says which pages of a block hold something.
type residency struct {
	address uint64
	// own pages are readable, and mapped by this process alone.
	own pageSet
	// other pages are shared copy-on-write, swapped or unreadable.
	other pageSet
	// protected and softDirty are the kernel's marks.
	protected, softDirty pageSet
	// frames is a sum of where its pages lie in the machine's memory. Only a scan of unfollowed regions makes it.
	frames uint64
	// unwritten and watched are what a tracker makes of those.
	unwritten, watched pageSet
}

// read fills the wanted pages of block. process_vm_readv is the fast way, but
// it pins pages, which would give the process a copy of each page that it shares.
func (p *process) read(found residency, wanted pageSet, block []byte) error {
	for first, count := range (found.own & wanted).runs {
		into := block[first*pageSize : (first+count)*pageSize]
		if n, err := proc.Peek(p.pid, uintptr(found.address+first*pageSize), into); err != nil {
			return err
		} else if n < len(into) {
			return io.ErrUnexpectedEOF
		}
	}
	for first, count := range (found.other & wanted).runs {
		if _, err := p.mem.ReadAt(block[first*pageSize:(first+count)*pageSize], int64(found.address+first*pageSize)); err != nil {
			return err
		}
	}
	return nil
}
