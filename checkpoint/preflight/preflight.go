// Package preflight looks at a running pod for whatever would make a live move
// fail or change it. What it does not know to be carried, it refuses.
package preflight

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/internal/errclass"
)

// maxProblems is as many as a status holds.
const maxProblems = 16

// Findings is the result of an inspection.
type Findings struct {
	Problems []errclass.Error
	// FacadeReliance says what would go wrong on a target without the facade, if anything would.
	FacadeReliance string
	MemoryBytes    int64
	FileBytes      int64
	// MayPass is set if a problem is one that healthy programs have for a moment.
	MayPass bool
	// Untouchable is set if a problem rules out looking at the pod's files.
	Untouchable bool
}

// Add records a problem, unless it is known or the list is full.
func (f *Findings) Add(class errclass.Class, format string, args ...any) {
	problem := *class.Errorf(format, args...)
	if len(f.Problems) < maxProblems && !slices.Contains(f.Problems, problem) {
		f.Problems = append(f.Problems, problem)
	}
}

func (f *Findings) addPassing(class errclass.Class, format string, args ...any) {
	f.Add(class, format, args...)
	f.MayPass = true
}

// Has reports whether a problem with that class was found.
func (f *Findings) Has(class errclass.Class) bool {
	return slices.ContainsFunc(f.Problems, func(p errclass.Error) bool { return p.Class == class })
}

// InspectProcesses looks at what the pod's processes hold at this moment.
func (f *Findings) InspectProcesses(pod checkpoint.Pod) error {
	if excess := processExcess(pod); excess != "" {
		f.Add(errclass.TooLarge, "%s", excess)
		f.Untouchable = true
		return nil
	}
	common, err := newCommons(f, pod)
	if err != nil {
		return err
	}
	// A container that has ended is reported below.
	if common.earlier, err = pod.UnixSockets(); err != nil && !proc.Gone(err) {
		return err
	}
	for _, c := range pod.Containers {
		if err := common.inspectContainer(c); proc.Gone(err) {
			f.Add(errclass.PodNotRunning, "container %s has ended", c.Name)
		} else if err != nil {
			return fmt.Errorf("inspect container %s: %w", c.Name, err)
		}
	}
	if f.Untouchable {
		return nil
	}
	if err := errors.Join(common.inspectUnixSockets(pod), common.inspectUndumped(pod)); err != nil && !proc.Gone(err) {
		return err
	}
	return f.inspectOpenFiles(pod)
}

// InspectFiles measures the pod's file trees, and counts their names in tally as it goes.
func (f *Findings) InspectFiles(ctx context.Context, pod checkpoint.Pod, tally *files.Tally) error {
	trees, err := pod.Trees()
	if notOverlay, ok := errors.AsType[*files.NotOverlayError](err); ok {
		f.Add(errclass.NodeNotCapable, "containerd does not use the overlayfs snapshotter: %v", notOverlay)
		return nil
	} else if err != nil {
		return err
	}
	if err = f.measure(ctx, trees, tally); errors.Is(err, files.ErrTooManyNames) {
		f.Add(errclass.TooLarge, "%v", files.ErrTooManyNames)
		return nil
	}
	return err
}

func (f *Findings) measure(ctx context.Context, trees checkpoint.Trees, tally *files.Tally) error {
	for name, tree := range trees {
		if err := files.Count(ctx, tree, tally); err != nil {
			return fmt.Errorf("list %s: %w", name, err)
		}
	}
	tally.Reset()
	for _, name := range slices.Sorted(maps.Keys(trees)) {
		size, err := files.Measure(ctx, trees[name], tally)
		if unsupported, ok := errors.AsType[*files.UnsupportedError](err); ok {
			f.Add(errclass.UnsupportedFile, "%s: %v", name, unsupported)
		} else if err != nil {
			return fmt.Errorf("measure %s: %w", name, err)
		}
		f.FileBytes += size
	}
	return nil
}
