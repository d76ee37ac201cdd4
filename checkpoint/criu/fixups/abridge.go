package fixups

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/mm"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/proc"
)

const (
	// smallestAbridged is the size of mapping below which CRIU's walk is the cheaper.
	smallestAbridged = 256 << 10
	// smallestReservation is far below any node's memory, which is what the kernel holds a mapping against.
	smallestReservation = 256 << 20
	// longestRun keeps a number of pages within the 32 bits that CRIU had for it before 4.2.
	longestRun = 1 << 40
)

var pageSize = uint64(os.Getpagesize())

// abridgement is a process's smaps in which each large mapping that the pager will fill is one page long.
//
// CRIU's dump takes time for each resident page of a mapping, and 16 bytes of memory for each page of
// its address space, even if it dumps none of them. So it reads this text in place of the real one, and
// its images are completed afterwards.
type abridgement struct {
	pid, innerPid int
	smaps         string
	// maps is what the text is true of.
	maps string
	// ends holds the real end of each abridged mapping, by its start.
	ends map[uint64]uint64
	// hidden holds the mappings of omitted segments, which CRIU does not see at all.
	hidden []listing
	// foreseen means that it was made while the process ran.
	foreseen bool
}

func abridgeProcess(pid, innerPid int) (*abridgement, error) {
	maps, err := proc.Read(pid, "maps")
	if err != nil {
		return nil, err
	}
	smaps, err := proc.Read(pid, "smaps")
	if err != nil {
		return nil, err
	}
	a := &abridgement{pid: pid, innerPid: innerPid, maps: maps}
	a.smaps, a.ends = abridge(smaps)
	return a, nil
}

// abridge keeps of each mapping the two lines that CRIU reads: its first, and its flags.
func abridge(smaps string) (text string, ends map[uint64]uint64) {
	var out strings.Builder
	var heading string
	ends = map[uint64]uint64{}
	for line := range strings.Lines(smaps) {
		if first := line[0]; first < 'A' || first > 'Z' {
			heading = line
		} else if flags, found := strings.CutPrefix(line, "VmFlags:"); found {
			if start, end, ok := leftToPager(heading, flags); ok && end-start >= smallestAbridged {
				_, rest, _ := strings.Cut(heading, " ")
				heading, ends[start] = fmt.Sprintf("%x-%x %s", start, start+pageSize, rest), end
			}
			out.WriteString(heading + line)
		}
	}
	return out.String(), ends
}

// leftToPager reports whether a mapping is plain private memory, of which CRIU needs to see no page.
func leftToPager(heading, flags string) (start, end uint64, ok bool) {
	fields := append(strings.Fields(heading), "")
	if len(fields) < 6 || fields[4] != "0" || !strings.HasSuffix(fields[1], "-p") {
		return 0, 0, false
	}
	if name := fields[5]; name != "" && name != "[heap]" && !strings.HasPrefix(name, "[anon:") {
		return 0, 0, false
	}
	for flag := range strings.FieldsSeq(flags) {
		// Growing down, locked, huge, droppable, a shadow stack, or a device's.
		if slices.Contains([]string{"gd", "lo", "ht", "dp", "ss", "io", "pf"}, flag) {
			return 0, 0, false
		}
	}
	_, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end)
	return start, end, err == nil
}

// complete makes the images what CRIU would have written, had it found every hidden page resident.
func (a *abridgement) complete(dir image.Dir) error {
	if maps, err := proc.Read(a.pid, "maps"); err != nil {
		return err
	} else if maps != a.maps {
		return fmt.Errorf("the mappings of process %d changed while it was dumped", a.innerPid)
	}
	pagemap, err := image.ReadPagemap(dir.File("pagemap-%d", a.innerPid))
	if err != nil {
		return err
	}
	err = image.Rewrite(dir.File("mm-%d", a.innerPid), func(spaces []*mm.MmEntry) ([]*mm.MmEntry, error) {
		completed := 0
		for _, space := range spaces {
			for _, m := range space.GetVmas() {
				end, abridged := a.ends[m.GetStart()]
				if !abridged || m.GetStatus()&image.MappingPrivateAnonymous == 0 {
					continue
				}
				// A CRIU that has read the real smaps needs no help.
				for start := m.GetEnd(); start < end; start += longestRun {
					pagemap.Runs = append(pagemap.Runs, image.Run{Start: start, End: min(end, start+longestRun), Where: image.Lazy})
				}
				m.End = &end
				// A restore maps everything writable at first, which the kernel may refuse for a mere reservation.
				if m.GetProt()&unix.PROT_WRITE == 0 && end-m.GetStart() >= smallestReservation {
					m.Flags = new(m.GetFlags() | unix.MAP_NORESERVE)
				}
				completed++
			}
		}
		if completed != len(a.ends) {
			return nil, fmt.Errorf("CRIU has dumped %d of the %d large mappings of process %d", completed, len(a.ends), a.innerPid)
		}
		return spaces, nil
	})
	if err != nil {
		return err
	}
	slices.SortFunc(pagemap.Runs, func(a, b image.Run) int { return cmp.Compare(a.Start, b.Start) })
	return pagemap.Write(dir.File("pagemap-%d", a.innerPid))
}
