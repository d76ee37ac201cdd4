// Package preflight looks at a running pod for whatever would make a live move
// fail or change it. What it does not know to be carried, it refuses.
package preflight

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
)

// maxProblems is as many as a status holds.
const maxProblems = 16

// Findings is the result of an inspection.
type Findings struct {
	Problems    []v1alpha1.Problem
	Reliances   []v1alpha1.Reliance
	MemoryBytes int64
	FileBytes   int64
	// MayPass is set if a problem is one that healthy programs have for a moment.
	MayPass bool
}

// Add records a problem, unless it is known or the list is full.
func (f *Findings) Add(reason v1alpha1.Reason, format string, args ...any) {
	problem := *v1alpha1.Problemf(reason, format, args...)
	if len(f.Problems) < maxProblems && !slices.Contains(f.Problems, problem) {
		f.Problems = append(f.Problems, problem)
	}
}

// Rely records that the pod can move only to a node with the feature. The message names the process and the
// object. The first one for each feature is kept.
func (f *Findings) Rely(feature v1alpha1.Feature, format string, args ...any) {
	if !slices.ContainsFunc(f.Reliances, func(r v1alpha1.Reliance) bool { return r.Feature == feature }) {
		message := v1alpha1.Problemf(v1alpha1.ReasonIncompatibleNode, format, args...).Message
		f.Reliances = append(f.Reliances, v1alpha1.Reliance{Feature: feature, Message: message})
	}
}

func (f *Findings) addPassing(reason v1alpha1.Reason, format string, args ...any) {
	f.Add(reason, format, args...)
	f.MayPass = true
}

// Has reports whether a problem with that reason was found.
func (f *Findings) Has(reason v1alpha1.Reason) bool {
	return slices.ContainsFunc(f.Problems, func(p v1alpha1.Problem) bool { return p.Reason == reason })
}

// InspectProcesses looks at what the pod's processes hold at this moment.
func (f *Findings) InspectProcesses(pod checkpoint.Pod) error {
	if excess := processExcess(pod); excess != "" {
		f.Add(v1alpha1.ReasonTooLarge, "%s", excess)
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
			f.Add(v1alpha1.ReasonPodNotRunning, "container %s has ended", c.Name)
		} else if err != nil {
			return fmt.Errorf("inspect container %s: %w", c.Name, err)
		}
	}
	if err := errors.Join(common.inspectUnixSockets(pod), common.inspectMappedLocks(), f.inspectIPC(pod), common.inspectCreators(pod), common.inspectSignatures(pod)); err != nil && !proc.Gone(err) {
		return err
	}
	return f.inspectOpenFiles(pod)
}

// InspectFiles measures the pod's file trees, and counts their names in tally as it goes.
func (f *Findings) InspectFiles(ctx context.Context, pod checkpoint.Pod, tally *files.Tally) error {
	trees, err := pod.Trees()
	if notOverlay, ok := errors.AsType[*files.NotOverlayError](err); ok {
		f.Add(v1alpha1.ReasonNodeNotCapable, "containerd does not use the overlayfs snapshotter: %v", notOverlay)
		return nil
	} else if err != nil {
		return err
	}
	if err = f.measure(ctx, trees, tally); errors.Is(err, files.ErrTooManyNames) {
		f.Add(v1alpha1.ReasonTooLarge, "%v", files.ErrTooManyNames)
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
			f.Add(v1alpha1.ReasonUnsupportedFile, "%s: %v", name, unsupported)
		} else if err != nil {
			return fmt.Errorf("measure %s: %w", name, err)
		}
		f.FileBytes += size
	}
	return nil
}
