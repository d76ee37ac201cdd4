package held

import (
	"context"
	"errors"
	"fmt"
	"io"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/internal/errclass"
)

// Arrival is the target's side, for a whole pod. Its methods are called in this
// order, and only ReadNotes concurrently, for different containers.
type Arrival struct {
	trees      map[string]files.Tree
	containers map[string]*arriving
	traces     *traces
}

// arriving is one container of an Arrival.
type arriving struct {
	*traces
	name   string
	bundle bundle.Bundle
	dir    criu.Dir
	layout layout
	notes  *notes

	// external and moved hold the target's paths of noted files, by CRIU's key and
	// by the source's path. places holds them by inode.
	external, moved map[string]string
	places          map[fixups.Inode]string
	// watched holds the paths at which CRIU makes the watches.
	watched   map[fixups.Inode]string
	hasQueues bool
}

// NewArrival takes the replacement's trees.
func NewArrival(trees map[string]files.Tree) *Arrival {
	return &Arrival{trees: trees, containers: map[string]*arriving{}, traces: newTraces()}
}

// Expect adds a container, which will be restored from dir.
func (a *Arrival) Expect(name string, b bundle.Bundle, dir criu.Dir) {
	a.containers[name] = &arriving{traces: a.traces, name: name, bundle: b, dir: dir}
}

// ReadNotes takes the latest survey of a container, and refuses one that does not
// fit the replacement.
func (a *Arrival) ReadNotes(container string, r io.Reader) (err error) {
	c := a.containers[container]
	if c.notes, err = format.Read(r); err != nil {
		return err
	}
	if c.layout == nil {
		spec, err := c.bundle.Spec()
		if err != nil {
			return err
		}
		if c.layout, err = readLayout(c.bundle, spec, a.trees); err != nil {
			return err
		}
	}
	for _, point := range c.notes.Binds {
		if m := c.layout.at(point); m.point != point || m.origin == fromCRIU {
			return errclass.UnsupportedFile.Errorf("container %s has a mount at %q that the target's runtime does not give the replacement", container, point)
		}
	}
	return nil
}

// BindSubPaths does that part of Arrange early, with the files that have arrived so far.
func (a *Arrival) BindSubPaths() error { return a.each((*arriving).bindSubPaths) }

// Arrange readies the files and images for the restore, once all have arrived.
func (a *Arrival) Arrange() error {
	return a.each(func(c *arriving) error {
		c.external, c.moved, c.places = map[string]string{}, map[string]string{}, map[fixups.Inode]string{}
		c.watched = map[fixups.Inode]string{}
		for _, step := range []func() error{c.bindSubPaths, c.applyEdits, c.placeNameless, c.placeProvided, c.rewriteImages} {
			if err := step(); err != nil {
				return err
			}
		}
		return nil
	})
}

// Finish takes away what Arrange and the restore left in the pod's files, mends
// locks and watches, and tells watchers what they have missed. The restored
// containers must be frozen.
func (a *Arrival) Finish(ctx context.Context) error {
	if err := a.each(func(c *arriving) error { return errors.Join(c.relock(ctx), c.flagWatches()) }); err != nil {
		return err
	}
	if err := a.traces.erase(&a.traces.names); err != nil {
		return err
	}
	if err := a.each((*arriving).resetQueues); err != nil {
		return err
	}
	if len(a.traces.watchedNames) > 0 {
		if err := a.traces.erase(&a.traces.watchedNames); err != nil {
			return err
		}
	}
	return a.each((*arriving).announceDifferences)
}

// Close lets go of the pod's volumes.
func (a *Arrival) Close() error { return a.traces.close() }

// each leaves out containers whose notes have not arrived.
func (a *Arrival) each(do func(*arriving) error) error {
	for _, c := range a.containers {
		if c.notes == nil {
			continue
		}
		if err := do(c); err != nil {
			return fmt.Errorf("open files of container %s: %w", c.name, err)
		}
	}
	return nil
}
