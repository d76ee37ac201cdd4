package checkpoint

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/files/held"
	"drover.dev/drover/checkpoint/state"
)

// OpenFiles surveys the files that a pod's containers hold, map, watch and mount.
type OpenFiles struct {
	pod       Pod
	dir       string
	surveyors map[string]*held.Surveyor
	// Surveys holds the latest of each container.
	Surveys map[string]*held.Survey
}

// NewOpenFiles takes the pod's trees, and the work folder of its capture if it has one.
func NewOpenFiles(pod Pod, trees Trees, dir string) *OpenFiles {
	o := &OpenFiles{pod: pod, dir: dir, surveyors: map[string]*held.Surveyor{}, Surveys: map[string]*held.Survey{}}
	for _, c := range pod.Containers {
		o.surveyors[c.Name] = held.NewSurveyor(c.Name, c.Bundle, trees)
	}
	return o
}

// Survey looks at all containers.
func (o *OpenFiles) Survey() error {
	tables, err := o.pod.Descriptors()
	if err != nil {
		return err
	}
	return o.survey(tables)
}

func (o *OpenFiles) survey(tables Descriptors) error {
	var mu sync.Mutex
	return together(o.pod.Containers, func(c Container) error {
		survey, err := o.surveyors[c.Name].Take(tables[c.Name])
		if err != nil {
			return fmt.Errorf("its open files: %w", err)
		}
		mu.Lock()
		defer mu.Unlock()
		o.Surveys[c.Name] = survey
		return nil
	})
}

// prime surveys the frozen pod, and tells CRIU what it has to know.
func (o *OpenFiles) prime(tables Descriptors) error {
	if err := o.survey(tables); err != nil {
		return err
	}
	for name, survey := range o.Surveys {
		if len(survey.Problems) > 0 {
			return &survey.Problems[0]
		}
		if err := o.surveyors[name].Prime(survey, containerDir(o.dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// passOptions adds a tree's unlinked files to the options of a pass.
func (o *OpenFiles) passOptions(tree string, options files.PassOptions) files.PassOptions {
	for _, name := range slices.Sorted(maps.Keys(o.Surveys)) {
		options.Unlinked = append(options.Unlinked, o.Surveys[name].Unlinked[tree]...)
	}
	return options
}

// send also serves before the pause, when it lets the target refuse in time.
func (o *OpenFiles) send(ctx context.Context, sink state.Sink) error {
	group, ctx := errgroup.WithContext(ctx)
	for name, survey := range o.Surveys {
		group.Go(func() error { return sink(ctx, state.Held(name), survey.WriteNotes) })
	}
	return group.Wait()
}

// WithOpenFiles calls restore, which must leave the containers frozen, while the
// files that they held open are where CRIU's images say. No Receive may be running.
func (s *Staging) WithOpenFiles(ctx context.Context, restore func() error) error {
	if err := s.arrival.Arrange(); err != nil {
		return err
	}
	if err := s.withCarried(ctx, restore); err != nil {
		return err
	}
	return s.arrival.Finish(ctx)
}
