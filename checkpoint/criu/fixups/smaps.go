package fixups

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/criu/image"
	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/memory/vmflags"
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
