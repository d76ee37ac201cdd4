package fixups

import (
	"fmt"
	"os"
	"strings"

	"github.com/prometheus/procfs"
)

// smallestForeseen is the resident size from which smaps, at some 20 ms for each GiB, is slow to read.
const smallestForeseen = 128 << 20

// foresight holds abridgements that were made before the pause, by pid. One is used if the process
// still has the same mappings. Their flags, which only smaps shows, are checked beside the restore.
type foresight map[int]*abridgement

// foresee takes running processes by their inner pids, and leaves out those that change under it.
func foresee(pids map[int]int) foresight {
	f := foresight{}
	for innerPid, pid := range pids {
		proc, _ := procfs.NewProc(pid)
		if status, _ := proc.NewStatus(); status.RssAnon+status.RssShmem < smallestForeseen {
			continue
		}
		if a, err := abridgeProcess(pid, innerPid); err == nil {
			a.foreseen, f[pid] = true, a
		}
	}
	return f
}

// abridge takes a frozen process.
func (f foresight) abridge(pid, innerPid int) (*abridgement, error) {
	if a := f[pid]; a != nil && a.innerPid == innerPid {
		if maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid)); string(maps) == a.maps {
			return a, nil
		}
	}
	return abridgeProcess(pid, innerPid)
}

// ownFlags are those that tracking or the dump may change, and that CRIU ignores.
var ownFlags = strings.NewReplacer(" uw ", " ", " sd ", " ")

// confirm fails if what was foreseen of a frozen process is not true.
func (a *abridgement) confirm() error {
	if !a.foreseen {
		return nil
	}
	now, err := abridgeProcess(a.pid, a.innerPid)
	if err != nil {
		return err
	}
	// Two flags in a row share a space.
	if strip := ownFlags.Replace; strip(strip(now.smaps)) != strip(strip(a.smaps)) {
		return fmt.Errorf("process %d changed the flags of a mapping just before the pause", a.innerPid)
	}
	return nil
}
