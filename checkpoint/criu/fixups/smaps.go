package fixups

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/memory/vmflags"
	"drover.dev/drover/checkpoint/proc"
)

// Smaps shows one dump false lists of its processes' mappings.
type Smaps struct {
	View View
	// Dir takes the false files.
	Dir string

	abridged   []*abridgement
	omission   omission
	foresight  foresight
	confirming errgroup.Group
}

// Foresee does the slow part of Abridge while the processes still run.
func (s *Smaps) Foresee(pids map[int]int) { s.foresight = foresee(pids) }

// Omit makes Abridge leave out the segments, given with their sizes, of which CRIU needs to see no mapping.
func (s *Smaps) Omit(sizes map[segments.ID]int64) { s.omission = maps.Clone(sizes) }

// Omitted returns those that Abridge has left out.
func (s *Smaps) Omitted() []segments.ID { return slices.Collect(maps.Keys(s.omission)) }

// Abridge spares CRIU the walk over the memory of the frozen processes, which are given by their inner pids.
func (s *Smaps) Abridge(pids map[int]int) error {
	all := make([]*abridgement, len(pids))
	var reading errgroup.Group
	reading.SetLimit(runtime.GOMAXPROCS(0))
	for i, innerPid := range slices.Collect(maps.Keys(pids)) {
		reading.Go(func() (err error) {
			all[i], err = s.foresight.abridge(pids[innerPid], innerPid)
			return err
		})
	}
	if err := reading.Wait(); err != nil {
		return err
	}
	for _, a := range all {
		if fault := vmflags.Uncarried(a.smaps); fault != "" {
			return fmt.Errorf("process %d has %s", a.innerPid, fault)
		}
		s.omission.narrow(a)
	}
	for _, a := range all {
		var shown string
		if shown, a.hidden = s.omission.split(a.smaps); len(a.ends)+len(a.hidden) == 0 {
			continue
		}
		file := filepath.Join(s.Dir, fmt.Sprint("smaps-", a.innerPid))
		if err := os.WriteFile(file, []byte(shown), 0o600); err != nil {
			return err
		}
		if err := s.View.cover(fmt.Sprintf("/proc/%d/smaps", a.pid), file); err != nil {
			return err
		}
		s.abridged = append(s.abridged, a)
	}
	return nil
}

// Complete adds to the images what Abridge has hidden.
func (s *Smaps) Complete(images image.Dir) error {
	for _, a := range s.abridged {
		if err := a.complete(images); err != nil {
			return err
		}
		s.confirming.Go(a.confirm)
	}
	return s.omission.complete(images, s.abridged)
}

// Confirm fails if what Foresee found was no longer true at the dump. It follows Complete.
func (s *Smaps) Confirm() error { return s.confirming.Wait() }

// smallestForeseen is the resident size from which smaps, at some 20 ms for each GiB, is slow to read.
const smallestForeseen = 128 << 20

// foresight holds abridgements that were made before the pause, by pid. One is used if the process
// still has the same mappings. Their flags, which only smaps shows, are checked beside the restore.
type foresight map[int]*abridgement

// foresee takes running processes by their inner pids, and leaves out those that change under it.
func foresee(pids map[int]int) foresight {
	f := foresight{}
	for innerPid, pid := range pids {
		if status, _ := proc.StatusOf(pid); status.Bytes("RssAnon", "RssShmem") < smallestForeseen {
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
		if maps, _ := proc.Read(pid, "maps"); maps == a.maps {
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
